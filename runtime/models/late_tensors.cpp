#include "runtime/models/late_tensors.h"

#include "base/fail.h"

namespace muster::detail {
namespace {

std::vector<std::pair<std::string, at::Tensor>> buffers_and_parameters(
    const torch::nn::Module& module) {
  auto all = module.named_buffers().pairs();
  std::ranges::move(module.named_parameters().pairs(), std::back_inserter(all));
  return all;
}

}  // namespace

void LateTensors::add(const torch::nn::Module& model) {
  const auto watch = [&](const std::shared_ptr<const torch::nn::Module>& module,
                         std::string prefix) {
    Watched& entry = watched_.emplace_back(Watched{module, std::move(prefix), {}});
    for (const auto& [name, tensor] : buffers_and_parameters(*module)) entry.names.insert(name);
  };
  const auto owned = model.weak_from_this().lock();
  const auto is_it = [&](const Watched& entry) { return entry.module.lock() == owned; };
  if (owned && std::ranges::none_of(watched_, is_it)) watch(owned, "");
  if (owned) return;
  // Nothing tells when a module on the stack is gone.
  for (const auto& child : model.named_children()) watch(child.value(), child.key() + ".");
}

void LateTensors::require_none(const PreparedModels& models) const {
  const auto is_saved = [&](const at::Tensor& tensor) {
    return std::ranges::any_of(models.catalogue(), [&](const PreparedModels::Listing& model) {
      return std::ranges::any_of(model.named_tensors.tensors, [&](const core::ModelTensor& entry) {
        return entry.tensor.is_same(tensor);
      });
    });
  };
  for (const Watched& entry : watched_) {
    const auto module = entry.module.lock();
    if (!module) continue;
    for (const auto& [name, tensor] : buffers_and_parameters(*module)) {
      if (entry.names.contains(name) || is_saved(tensor)) continue;
      fail(
          "'{}{}' was registered after prepare(), so a checkpoint would lack it. "
          "Register it before, empty if its size is not known yet, or pass a module that comes "
          "later to Accelerator::prepare ahead of its optimizer",
          entry.prefix, name);
    }
  }
}

}  // namespace muster::detail
