#include "runtime/precision/master_weights.h"

#include <c10/core/GradMode.h>

#include <unordered_set>

#include "core/half_types.h"
#include "core/model/named_tensors.h"
#include "core/tensor/init/pending.h"

namespace muster::detail {
namespace {

/// A layer's own tensors stay of one type, as most operators demand.
void find_trained_halves(const torch::nn::Module& module, std::unordered_set<const void*>& found) {
  std::vector<at::Tensor> own = module.parameters(/*recurse=*/false);
  if (std::ranges::any_of(own, [](const at::Tensor& tensor) {
        return core::is_half_type(tensor.scalar_type()) && tensor.requires_grad();
      })) {
    std::ranges::copy(module.buffers(/*recurse=*/false), std::back_inserter(own));
    for (const at::Tensor& tensor : own) {
      if (core::is_half_type(tensor.scalar_type())) found.insert(tensor.unsafeGetTensorImpl());
    }
  }
  for (const auto& child : module.children()) find_trained_halves(*child, found);
}

/// A tensor that has no memory yet gets none.
at::Tensor widened(const at::Tensor& tensor) {
  const auto pending = core::Pending::of(tensor);
  return pending ? pending->converted(tensor, at::kFloat) : tensor.to(at::kFloat);
}

}  // namespace

bool make_master_weights(const torch::nn::Module& model) {
  std::unordered_set<const void*> halves;
  find_trained_halves(model, halves);
  const c10::NoGradGuard no_grad;
  for (const core::ModelTensor& entry : core::NamedTensors(model).tensors) {
    if (!halves.contains(entry.tensor.unsafeGetTensorImpl())) continue;
    const at::Tensor wide = widened(entry.tensor);
    entry.tensor.mutable_grad().reset();
    entry.tensor.set_data(wide);
    for (const at::Tensor& twin : entry.twins) twin.set_data(wide);
  }
  return !halves.empty();
}

}  // namespace muster::detail
