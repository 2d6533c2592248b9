#include "runtime/models/late_buffers.h"

#include "base/fail.h"

namespace muster::detail {

void LateBuffers::add(const torch::nn::Module& model) {
  const auto watch = [&](const std::shared_ptr<const torch::nn::Module>& module,
                         std::string prefix) {
    const std::vector<std::string> names = module->named_buffers().keys();
    watched_.push_back({module, std::move(prefix), {names.begin(), names.end()}});
  };
  const auto owned = model.weak_from_this().lock();
  const auto is_it = [&](const Watched& entry) { return entry.module.lock() == owned; };
  if (owned && std::ranges::none_of(watched_, is_it)) watch(owned, "");
  if (owned) return;
  // Nothing tells when a module on the stack is gone.
  for (const auto& child : model.named_children()) watch(child.value(), child.key() + ".");
}

void LateBuffers::require_none(const PreparedModels& models) const {
  const auto is_saved = [&](const at::Tensor& buffer) {
    return std::ranges::any_of(models.catalogue(), [&](const PreparedModels::Listing& model) {
      return std::ranges::any_of(model.named_tensors.tensors, [&](const core::ModelTensor& entry) {
        return entry.tensor.is_same(buffer);
      });
    });
  };
  for (const Watched& entry : watched_) {
    const auto module = entry.module.lock();
    if (!module) continue;
    for (const auto& buffer : module->named_buffers()) {
      if (entry.names.contains(buffer.key()) || is_saved(buffer.value())) continue;
      fail(
          "the buffer '{}{}' was registered after prepare(), so a checkpoint would lack it. "
          "Register it before, empty if its size is not known yet, or pass a module that comes "
          "later to Accelerator::prepare ahead of its optimizer",
          entry.prefix, buffer.key());
    }
  }
}

}  // namespace muster::detail
