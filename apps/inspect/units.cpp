#include "apps/inspect/units.h"

#include <torch/nn/module.h>

#include <algorithm>

#include "base/fail.h"
#include "base/memory.h"
#include "base/text.h"
#include "core/io/checkpoint.h"
#include "fsdp/unit_plan.h"

namespace muster::inspect {
namespace {

bool is_index(const std::string& name) {
  return name.find_first_not_of("0123456789") == std::string::npos;
}

/// Puts 2 before 10.
struct InNumberOrder {
  bool operator()(const std::string& a, const std::string& b) const {
    return a.size() != b.size() ? a.size() < b.size() : a < b;
  }
};

/// The tree of modules that the names of the tensors imply.
struct Outline {
  std::map<std::string, std::unique_ptr<Outline>, InNumberOrder> children;
  std::vector<std::int64_t> counts;

  void add(const core::TensorSpec& spec) {
    constexpr std::size_t kDeepest = 64;
    const std::vector<std::string> path = split(spec.name, '.');
    Outline* place = this;
    for (std::size_t i = 0; i + 1 < std::min(path.size(), kDeepest); ++i) {
      std::unique_ptr<Outline>& child = place->children[path[i]];
      if (!child) child = std::make_unique<Outline>();
      place = child.get();
    }
    place->counts.push_back(spec.count());
  }

  std::shared_ptr<torch::nn::Module> as_module() const {
    const bool is_list = !children.empty() && std::ranges::all_of(children, [](const auto& child) {
      return is_index(child.first);
    });
    auto made = std::make_shared<torch::nn::Module>(is_list ? "ModuleList" : "Module");
    for (std::size_t i = 0; i < counts.size(); ++i) {
      made->register_parameter(std::to_string(i), at::empty({counts[i]}, at::kMeta), false);
    }
    for (const auto& [name, child] : children) made->register_module(name, child->as_module());
    return made;
  }
};

/// Older checkpoints of decoders hold one for each block. No model trains or even keeps them.
bool is_causal_mask(const core::TensorSpec& spec) {
  const std::vector<std::int64_t>& shape = spec.shape;
  return spec.name.ends_with(".bias") && shape.size() == 4 && shape[0] == 1 && shape[1] == 1 &&
         shape[2] == shape[3];
}

}  // namespace

nlohmann::json measure_units(const std::filesystem::path& checkpoint) {
  const std::uint64_t process_bytes = private_memory();
  Outline outline;
  std::vector<core::TensorSpec> weights;
  std::uint64_t buffer_bytes = 0;
  for (const core::StoredTensor& stored : core::Checkpoint::open(checkpoint).tensors) {
    if (is_causal_mask(stored.spec)) continue;
    if (c10::isFloatingType(stored.spec.dtype)) {
      outline.add(weights.emplace_back(stored.spec));
    } else {
      buffer_bytes += stored.spec.bytes();
    }
  }
  if (weights.empty()) {
    fail("{} holds no floating-point tensors, so it is not a model to train", checkpoint.string());
  }
  std::vector<std::int64_t> units;
  for (const fsdp::UnitPlan& unit : fsdp::plan_units(*outline.as_module(), {})) {
    units.push_back(0);
    for (const at::Tensor& parameter : unit.parameters) units.back() += parameter.numel();
  }
  const std::int64_t root = units.back();
  units.pop_back();
  // A file holds a tied weight once, and a head of its own would have the embedding's shape.
  const core::TensorSpec& largest =
      *std::ranges::max_element(weights, {}, &core::TensorSpec::count);
  return {
      {"units", units},
      {"root", root},
      {"largest_tensor", largest.count()},
      {"may_be_tied", std::ranges::count(weights, largest.shape, &core::TensorSpec::shape) == 1},
      {"buffer_bytes", buffer_bytes},
      {"process_bytes", process_bytes}};
}

}  // namespace muster::inspect
