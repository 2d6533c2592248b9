#include "core/torch/views.h"

#include <torch/csrc/autograd/variable.h>

#include "core/torch/storage.h"

namespace muster::core {

void forget_base(const at::Tensor& tensor) {
  if (!tensor.is_view() || tensor._base().requires_grad() ||
      is_on(at::Tensor(tensor._base()), tensor.storage()) ||
      !torch::autograd::impl::hooks(tensor).empty()) {
    return;
  }
  const bool requires_grad = tensor.requires_grad();
  tensor.unsafeGetTensorImpl()->set_autograd_meta(nullptr);
  tensor.set_requires_grad(requires_grad);
}

}  // namespace muster::core
