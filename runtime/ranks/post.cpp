#include "runtime/ranks/post.h"

#include <ATen/ops/empty.h>

#include "core/comm/agreement.h"
#include "settings/fail.h"

namespace muster::detail {
namespace {

/// Type, shape, and whether it is on the CPU.
using TensorForm = std::tuple<at::ScalarType, std::vector<std::int64_t>, bool>;

/// All of a parcel but the values of its tensors.
std::string waybill_of(const Parcel& parcel) {
  std::vector<TensorForm> forms;
  forms.reserve(parcel.tensors.size());
  for (const at::Tensor& tensor : parcel.tensors) {
    if (tensor.layout() != at::kStrided || tensor.is_quantized()) {
      fail("only dense tensors can be sent to other ranks; call to_dense() or dequantize() first");
    }
    forms.emplace_back(tensor.scalar_type(), tensor.sizes().vec(), tensor.is_cpu());
  }
  return parcel_of(std::tie(forms, parcel.bytes)).bytes;
}

Parcel deliver(core::ProcessGroup& process_group, const std::string& purpose, std::string waybill,
               const Parcel& own, int source, std::optional<int> destination) {
  Parcel listing;
  listing.bytes = std::move(waybill);
  Parcel parcel;
  for (const auto& [dtype, sizes, is_on_cpu] : listing.take<std::vector<TensorForm>>()) {
    const at::Tensor tensor =
        at::empty(sizes, at::device(is_on_cpu ? c10::kCPU : process_group.device()).dtype(dtype));
    if (process_group.rank() == source) tensor.copy_(own.tensors[parcel.tensors.size()].detach());
    process_group.run(destination ? core::transfer(purpose, tensor, source, *destination)
                                  : core::broadcast(purpose, tensor, source));
    parcel.tensors.push_back(tensor);
  }
  parcel.bytes = listing.take<std::string>();
  return destination.value_or(process_group.rank()) == process_group.rank() ? parcel : Parcel();
}

[[noreturn]] void fail_taking() {
  fail("another rank has sent a value of another type than this one expects");
}

}  // namespace

std::string_view Parcel::take_bytes(std::size_t count) {
  if (count > bytes.size() - bytes_taken_) fail_taking();
  return std::string_view(bytes).substr(std::exchange(bytes_taken_, bytes_taken_ + count), count);
}

at::Tensor Parcel::take_tensor() {
  if (tensors_taken_ == tensors.size()) fail_taking();
  return tensors[tensors_taken_++];
}

Parcel send_parcel(core::ProcessGroup& process_group, const std::string& purpose,
                   const Parcel& parcel, int source, std::optional<int> destination) {
  std::string waybill = core::broadcast_text(
      process_group, purpose, process_group.rank() == source ? waybill_of(parcel) : "", source);
  return deliver(process_group, purpose, std::move(waybill), parcel, source, destination);
}

std::vector<Parcel> gather_parcels(core::ProcessGroup& process_group, const std::string& purpose,
                                   const Parcel& parcel) {
  std::vector<Parcel> all;
  for (std::string& waybill : core::gather_text(process_group, purpose, waybill_of(parcel))) {
    const int source = static_cast<int>(all.size());
    all.push_back(deliver(process_group, purpose, std::move(waybill), parcel, source, {}));
  }
  return all;
}

}  // namespace muster::detail
