#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <fmt/ranges.h>
#include <muster/lora.h>

#include <cmath>
#include <set>

#include "base/fail.h"
#include "base/text.h"
#include "core/io/peft.h"
#include "core/model/linear_layers.h"
#include "core/model/module_tree.h"
#include "core/tensor/adapter.h"
#include "core/text.h"
#include "runtime/optim/owners.h"

namespace muster {
namespace {

constexpr std::int64_t kMaxLoraRank = 65536;

using core::LinearLayer;
using core::LinearLayers;

/// Whether it is adapted when no targets are named.
bool is_usual_target(const LinearLayer& layer) {
  const std::string name = core::plain_class_name(layer.module->name());
  return (name.ends_with("Linear") || name == "Conv1D") && !layer.is_head && !layer.is_tied;
}

[[noreturn]] void refuse_target(const std::string& what, const LinearLayers& layers) {
  std::set<std::string> names;
  for (const auto& [path, layer] : layers) {
    if (names.size() < 20) names.insert(path.substr(path.rfind('.') + 1));
  }
  fail("{:.300} is no linear layer of the model; those that it has are called {}", what,
       names.empty() ? "nothing" : fmt::to_string(fmt::join(names, ", ")));
}

std::vector<std::string> attach_adapters(ModuleRef model, const LinearLayers& layers,
                                         const core::PeftAdapter& adapters) {
  if (const double rate = adapters.options.dropout; std::isnan(rate) || rate < 0 || rate >= 1) {
    fail("the adapters' dropout is {}; it must be from 0 to below 1", rate);
  }
  std::map<const void*, std::string> adapted;
  for (const auto& [path, layer] : layers) {
    const at::Tensor& weight = layer.weight;
    if (layer.module->named_parameters(/*recurse=*/false).contains(core::kLoraDown)) {
      fail("'{}' has an adapter already", path);
    }
    if (detail::is_placed(weight)) {
      fail("the model is prepared or dispatched already; give it its adapters before that");
    }
    const auto [other, is_new] = adapted.emplace(weight.unsafeGetTensorImpl(), path);
    if (!is_new && (adapters.layers.contains(path) || adapters.layers.contains(other->second))) {
      fail(
          "'{}' and '{}' share their weight, so neither can have an adapter of its own; leave them "
          "out",
          other->second, path);
    }
  }
  for (const at::Tensor& parameter : model.get().parameters()) parameter.set_requires_grad(false);
  const auto options = std::make_shared<const LoraOptions>(adapters.options);
  std::vector<std::string> paths;
  for (const auto& [path, layer] : layers) {
    const auto found = adapters.layers.find(path);
    if (found == adapters.layers.end()) continue;
    const auto add = [&, &own = layer](const char* name, const at::Tensor& values) {
      const at::ScalarType dtype =
          own.weight.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
      return own.module->register_parameter(name, values.to(own.weight.device(), dtype));
    };
    core::attach_adapter(layer.weight, {.down = add(core::kLoraDown, found->second.down),
                                        .up = add(core::kLoraUp, found->second.up),
                                        .alpha = found->second.alpha,
                                        .is_transposed = layer.is_transposed,
                                        .layer = layer.module,
                                        .options = options});
    paths.push_back(path);
  }
  return paths;
}

}  // namespace

std::vector<std::string> add_lora(ModuleRef model, const LoraOptions& options) {
  const double alpha = options.alpha.value_or(static_cast<double>(options.rank));
  if (options.rank < 1 || options.rank > kMaxLoraRank || std::isnan(alpha) || alpha <= 0 ||
      alpha > 1e9) {
    fail(
        "LoRA was given the rank {} and the alpha {}; the first must be from 1 to {}, and the "
        "second above 0",
        options.rank, alpha, kMaxLoraRank);
  }
  const LinearLayers layers = core::linear_layers(model.get());
  core::PeftAdapter adapters{options, {}};
  std::set<std::string> unused(options.targets.begin(), options.targets.end());
  for (const auto& [path, layer] : layers) {
    bool is_target = options.targets.empty() && is_usual_target(layer);
    for (const std::string& target : options.targets) {
      if (!("." + path).ends_with("." + target) && !matches_pattern(target, path)) continue;
      is_target = true;
      unused.erase(target);
    }
    if (!is_target) continue;
    // As PEFT starts them.
    const double bound = 1 / std::sqrt(layer.inputs());
    adapters.layers[path] = {
        at::empty({options.rank, layer.inputs()}, at::kFloat).uniform_(-bound, bound),
        at::zeros({layer.outputs(), options.rank}, at::kFloat), alpha};
  }
  if (!unused.empty()) refuse_target("the LoRA target '" + *unused.begin() + "'", layers);
  if (adapters.layers.empty()) {
    refuse_target("with no targets, LoRA takes the class Linear, which", layers);
  }
  return attach_adapters(model, layers, adapters);
}

std::vector<std::string> load_lora(ModuleRef model, const std::filesystem::path& folder) {
  const core::PeftAdapter adapters = core::read_peft(folder);
  const LinearLayers layers = core::linear_layers(model.get());
  const std::map<std::string, LinearLayer> by_path(layers.begin(), layers.end());
  for (const auto& [path, adapter] : adapters.layers) {
    const auto found = by_path.find(path);
    if (found == by_path.end()) {
      refuse_target(fmt::format("'{}' in {}", path, folder.string()), layers);
    }
    const LinearLayer& layer = found->second;
    if (adapter.down.size(1) == layer.inputs() && adapter.up.size(0) == layer.outputs()) continue;
    fail(
        "the adapter of '{}' in {} is for {} inputs and {} outputs, but that layer has {} and {}; "
        "use the model that it was trained on",
        path, folder.string(), adapter.down.size(1), adapter.up.size(0), layer.inputs(),
        layer.outputs());
  }
  return attach_adapters(model, layers, adapters);
}

}  // namespace muster
