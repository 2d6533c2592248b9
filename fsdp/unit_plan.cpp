#include "fsdp/unit_plan.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <limits>
#include <regex>
#include <set>

#include "base/fail.h"
#include "core/model/blocks.h"
#include "core/model/module_tree.h"
#include "core/quant/quantized.h"

namespace muster::fsdp {
namespace {

using torch::nn::Module;

constexpr std::int64_t kNever = std::numeric_limits<std::int64_t>::max();
/// With no hint: smaller blocks are not worth a collective each, and are joined to their
/// neighbours.
constexpr std::int64_t kSmallestBlock = std::int64_t{1} << 15;
/// With no hint: a module of this size outside the blocks, such as an embedding, is a unit too.
constexpr std::int64_t kSmallestOwnUnit = std::int64_t{1} << 20;

bool is_list(const Module& module) {
  const std::string name = core::plain_class_name(module.name());
  return name == "ModuleList" || name == "Sequential";
}

std::int64_t size_of(const std::vector<at::Tensor>& parameters) {
  std::int64_t size = 0;
  for (const at::Tensor& parameter : parameters) size += parameter.numel();
  return size;
}

struct Rules {
  std::set<std::string> classes;
  /// A module is a unit once it has this many parameters that are in no smaller unit.
  std::int64_t module_size = kNever;
  /// So is a run of neighbours in a list.
  std::int64_t run_size = kNever;
  /// With no hint: the classes of the repeated blocks, and the parameters of the whole model.
  core::ClassNames blocks;
  std::int64_t model_size = 0;

  /// Whether `child` is one of the model's blocks, which are not split.
  bool is_block(const Module& parent, const Module& child) const {
    const std::string name = core::plain_class_name(child.name());
    if (model_size == 0 || name == "ModuleList") return false;
    if (!is_list(parent) && !blocks.contains(name)) return false;
    const std::int64_t size = size_of(child.parameters());
    // Small modules that are not in a list may be heads, of which each rank uses another.
    if (size <= kSmallestOwnUnit) return is_list(parent);
    return !core::is_stage_sized(size, model_size);
  }
};

Rules rules_for(const Module& model, const Settings& settings) {
  Rules rules;
  if (settings.fsdp_wrap_policy == WrapPolicy::kNone) return rules;
  for (const std::string& name : settings.fsdp_wrap_classes) {
    rules.classes.insert(core::plain_class_name(name));
  }
  if (settings.fsdp_min_num_params || settings.fsdp_wrap_policy == WrapPolicy::kBySize) {
    // As in Accelerate, 0 switches it off.
    const std::int64_t size = settings.fsdp_min_num_params.value_or(kDefaultUnitSize);
    if (size > 0) rules.module_size = rules.run_size = size;
  } else if (rules.classes.empty()) {
    rules.module_size = kSmallestOwnUnit;
    rules.run_size = kSmallestBlock;
    rules.blocks = core::repeated_blocks(core::ModuleTree(model));
    rules.model_size = size_of(model.parameters());
  }
  return rules;
}

class Planner {
 public:
  explicit Planner(Rules rules) : rules_(std::move(rules)) {}

  void ignore(const Module& model, const std::string& pattern) {
    const std::regex expression(pattern);
    bool has_match = false;
    for (const auto& item : model.named_modules("", /*include_self=*/false)) {
      if (!std::regex_match(item.key(), expression)) continue;
      has_match = true;
      claim(item.value()->parameters());
    }
    if (has_match) return;
    fail(
        "--fsdp-ignored-modules is '{}', which matches the whole path of no module; the model's "
        "paths begin with: {}",
        pattern, fmt::join(model.named_children().keys(), ", "));
  }

  std::vector<FsdpUnit> plan(const Module& model) {
    std::vector<at::Tensor> rest = visit(model, "");
    for (const std::string& name : rules_.classes) {
      if (classes_seen_.contains(name)) continue;
      fail("--fsdp-transformer-layer-cls-to-wrap names '{}', but the model's classes are: {}", name,
           fmt::join(classes_seen_, ", "));
    }
    units_.push_back({"", std::move(rest)});
    return std::move(units_);
  }

 private:
  /// Returns the parameters below `module` that are in no unit yet.
  std::vector<at::Tensor> visit(const Module& module, const std::string& path) {
    const std::string name = core::plain_class_name(module.name());
    classes_seen_.insert(name);
    std::vector<at::Tensor> rest = claim(module.parameters(/*recurse=*/false));

    std::vector<at::Tensor> run;
    std::string run_start;
    for (const auto& child : module.named_children()) {
      const std::string child_path = path.empty() ? child.key() : path + "." + child.key();
      const Module& element = *child.value();
      const bool is_block = rules_.is_block(module, element);
      if (run.empty()) run_start = child_path;
      std::vector<at::Tensor> below =
          is_block ? claim(element.parameters()) : visit(element, child_path);
      if (is_block && !is_list(module)) add_unit(child_path, below);
      std::ranges::move(below, std::back_inserter(run));
      if (is_list(module) && size_of(run) >= rules_.run_size) {
        add_unit(run_start == child_path ? child_path : run_start + "-" + child.key(), run);
      }
    }
    std::ranges::move(run, std::back_inserter(rest));

    if (!path.empty() && (rules_.classes.contains(name) || size_of(rest) >= rules_.module_size)) {
      add_unit(path, rest);
    }
    return rest;
  }

  std::vector<at::Tensor> claim(std::vector<at::Tensor> parameters) {
    std::ranges::transform(parameters, parameters.begin(), core::Quantized::stored_form);
    std::erase_if(parameters, [&](const at::Tensor& parameter) {
      return !claimed_.insert(parameter.unsafeGetTensorImpl()).second;
    });
    return parameters;
  }

  void add_unit(std::string name, std::vector<at::Tensor>& parameters) {
    if (!parameters.empty()) units_.push_back({std::move(name), std::exchange(parameters, {})});
  }

  Rules rules_;
  std::vector<FsdpUnit> units_;
  std::set<const void*> claimed_;
  std::set<std::string> classes_seen_;
};

}  // namespace

std::vector<FsdpUnit> plan_units(const Module& model, const Settings& settings) {
  // A lone layer, such as a head that comes late, has no parts that the settings could name.
  if (model.children().empty()) return Planner(Rules{}).plan(model);
  Planner planner(rules_for(model, settings));
  if (!settings.fsdp_ignored_modules.empty()) planner.ignore(model, settings.fsdp_ignored_modules);
  return planner.plan(model);
}

bool has_experts(const std::vector<FsdpUnit>& units, const core::NamedTensors& model) {
  std::set<const void*> of_experts;
  for (const core::ModelTensor& entry : model.tensors) {
    if (entry.name().find("expert") != std::string::npos) {
      of_experts.insert(entry.tensor.unsafeGetTensorImpl());
    }
  }
  return std::ranges::any_of(units, [&](const FsdpUnit& unit) {
    return !unit.parameters.empty() &&
           std::ranges::all_of(unit.parameters, [&](const at::Tensor& parameter) {
             return of_experts.contains(parameter.unsafeGetTensorImpl());
           });
  });
}

}  // namespace muster::fsdp
