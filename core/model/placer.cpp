#include "core/model/placer.h"

#include <ATen/ops/empty.h>

#include "core/tensor/init/deferred.h"

namespace muster::core {

void TensorPlacer::place(const ModelTensor& entry, bool keep_values) {
  const at::Tensor& tensor = entry.tensor;
  if (tensor.device() == device_) {
    materialise(tensor, keep_values);
    return;
  }
  Move& move = moves_[tensor.storage().unsafeGetStorageImpl()];
  if (!move.to) {
    const auto size = static_cast<std::int64_t>(tensor.storage().nbytes());
    const at::Tensor bytes = at::empty({size}, at::device(device_).dtype(at::kByte));
    if (keep_values || !fills_its_storage(tensor)) {
      bytes.copy_(values_of(make_view(tensor.storage(), {size}, {1}, 0, at::kByte)));
    }
    move = {tensor.storage(), bytes.storage()};
  }
  const at::Tensor moved = make_view(move.to, tensor.sizes(), tensor.strides(),
                                     tensor.storage_offset(), tensor.scalar_type());
  const auto rebind = [&](const at::Tensor& name) {
    name.mutable_grad().reset();
    name.set_data(moved);
  };
  rebind(tensor);
  for (const at::Tensor& twin : entry.twins) rebind(twin);
}

}  // namespace muster::core
