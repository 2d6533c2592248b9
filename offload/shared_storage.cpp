#include "offload/shared_storage.h"

#include "base/fail.h"
#include "core/tensor/storage.h"
#include "core/tensor/views.h"

namespace muster::offload {

std::optional<core::StoredTensor> locate_view(const core::ModelTensor& view,
                                              const core::ModelTensor& owner,
                                              const core::StoredTensor& stored) {
  const at::Tensor& tensor = view.tensor;
  const auto [first, end] = core::byte_span(tensor);
  const auto [owners_first, owners_end] = core::byte_span(owner.tensor);
  if (tensor.numel() == 0 || end <= owners_first || owners_end <= first) return std::nullopt;
  if (first < owners_first || end > owners_end || !owner.tensor.is_contiguous() ||
      !stored.strides.empty() || tensor.dtype() != owner.tensor.dtype()) {
    fail(
        "'{0}' shares memory with '{1}', which it cannot under this device map, and the checkpoint "
        "has only '{1}'. Add '{0}' to it, or keep both on one device in their own type",
        view.name(), owner.name());
  }
  const std::size_t skipped = (first - owners_first) / tensor.itemsize();
  return core::StoredTensor{
      .spec = {view.name(), stored.spec.dtype, tensor.sizes().vec()},
      .file = stored.file,
      .offset = stored.offset + (skipped * c10::elementSize(stored.spec.dtype)),
      .strides = tensor.is_contiguous() ? std::vector<std::int64_t>() : tensor.strides().vec()};
}

void abandon(const c10::Storage& storage, const std::string& name) {
  core::unbind(storage, {nullptr, storage.device()});
  core::hollow_out(
      storage, fmt::format("This tensor is a view of '{}' from before that was loaded onto another "
                           "device or into another type. Register it as a buffer, or make the view "
                           "in forward().",
                           name));
}

}  // namespace muster::offload
