#include "runtime/ranks/object_collectives.h"

#include <ATen/ops/empty.h>

#include "base/fail.h"
#include "core/comm/agreement.h"
#include "core/layout/sliced_tensor.h"

namespace muster::detail {
namespace {

/// Type, shape, and whether it is on the CPU.
using TensorForm = std::tuple<at::ScalarType, std::vector<std::int64_t>, bool>;

/// All of a packed object but the values of its tensors.
std::string waybill_of(const PackedObject& packed) {
  std::vector<TensorForm> forms;
  forms.reserve(packed.tensors.size());
  for (const at::Tensor& tensor : packed.tensors) {
    if (tensor.layout() != at::kStrided || tensor.is_quantized()) {
      fail("only dense tensors can be sent to other ranks; call to_dense() or dequantize() first");
    }
    forms.emplace_back(tensor.scalar_type(), tensor.sizes().vec(), tensor.is_cpu());
  }
  return pack_object(std::tie(forms, packed.bytes)).bytes;
}

PackedObject deliver(core::ProcessGroup& process_group, const std::string& tag, std::string waybill,
                     const PackedObject& own, int source, std::optional<int> destination) {
  PackedObject listing;
  listing.bytes = std::move(waybill);
  PackedObject packed;
  for (const auto& [dtype, sizes, is_on_cpu] : listing.take<std::vector<TensorForm>>()) {
    const at::Tensor tensor =
        at::empty(sizes, at::device(is_on_cpu ? c10::kCPU : process_group.device()).dtype(dtype));
    if (process_group.rank() == source) tensor.copy_(own.tensors[packed.tensors.size()].detach());
    process_group.run(destination ? core::transfer(tag, tensor, source, *destination)
                                  : core::broadcast(tag, tensor, source));
    packed.tensors.push_back(tensor);
  }
  packed.bytes = listing.take<std::string>();
  return destination.value_or(process_group.rank()) == process_group.rank() ? packed
                                                                            : PackedObject();
}

/// Collective under tensor parallelism, so also for ranks whose values are not sent.
PackedObject with_whole_tensors(PackedObject packed) {
  for (at::Tensor& tensor : packed.tensors) {
    tensor = core::unsliced(tensor, "all-gathering a tensor to send");
  }
  return packed;
}

[[noreturn]] void fail_taking() {
  fail("another rank has sent a value of another type than this one expects");
}

}  // namespace

std::string_view PackedObject::take_bytes(std::size_t count) {
  if (count > bytes.size() - bytes_taken_) fail_taking();
  return std::string_view(bytes).substr(std::exchange(bytes_taken_, bytes_taken_ + count), count);
}

at::Tensor PackedObject::take_tensor() {
  if (tensors_taken_ == tensors.size()) fail_taking();
  return tensors[tensors_taken_++];
}

PackedObject send_packed(core::ProcessGroup& process_group, const std::string& tag,
                         const PackedObject& given, int source, std::optional<int> destination) {
  const PackedObject packed = with_whole_tensors(given);
  std::string waybill = core::broadcast_text(
      process_group, tag, process_group.rank() == source ? waybill_of(packed) : "", source);
  return deliver(process_group, tag, std::move(waybill), packed, source, destination);
}

std::vector<PackedObject> gather_packed(core::ProcessGroup& process_group, const std::string& tag,
                                        const PackedObject& given) {
  const PackedObject packed = with_whole_tensors(given);
  std::vector<PackedObject> all;
  for (std::string& waybill : core::gather_text(process_group, tag, waybill_of(packed))) {
    const int source = static_cast<int>(all.size());
    all.push_back(deliver(process_group, tag, std::move(waybill), packed, source, {}));
  }
  return all;
}

}  // namespace muster::detail
