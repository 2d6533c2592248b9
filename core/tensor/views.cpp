#include "core/tensor/views.h"

#include <ATen/EmptyTensor.h>
#include <torch/csrc/autograd/variable.h>

#include "core/tensor/storage.h"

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

void copy_into(at::Tensor destination, at::Tensor source) {
  for (std::int64_t dim = 0; dim < destination.dim(); ++dim) {
    if (destination.stride(dim) != 0 || destination.size(dim) < 2) continue;
    destination = destination.narrow(dim, 0, 1);
    source = source.narrow(dim, 0, 1);
  }
  destination.copy_(source);
}

std::pair<std::size_t, std::size_t> byte_span(const at::Tensor& tensor) {
  const auto first = static_cast<std::size_t>(tensor.storage_offset());
  return {
      first * tensor.itemsize(),
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(), first)};
}

}  // namespace muster::core
