#include "core/tensor/routing.h"

#include <algorithm>
#include <atomic>
#include <optional>
#include <unordered_set>

#include "core/tensor/storage.h"

namespace muster::core {
namespace {

std::atomic<std::size_t> live_routings = 0;
thread_local std::optional<c10::Device> last_weights_device;

bool takes_any_devices(std::string_view name) {
  return name == "aten::copy_" || name == "aten::set_" || name.starts_with("aten::_copy_from") ||
         name.starts_with("aten::_foreach_") ||
         // These return views, through which a copy would swallow writes.
         name == "aten::broadcast_tensors" || name.starts_with("aten::atleast_");
}

/// LibTorch wants these on the CPU, wherever the operator runs.
bool stays_on_cpu(const c10::Argument& argument) {
  static const std::unordered_set<std::string_view> names = {
      "batch_sizes", "input_lengths", "target_lengths", "tensor_indices_or_sections"};
  return names.contains(argument.name());
}

bool is_number(const at::Tensor& tensor) { return tensor.is_cpu() && tensor.dim() == 0; }

/// Operators take a single number from the CPU, but not in a list, as `stack` has.
bool may_stay(const OperatorCall& call, const at::Tensor& tensor) {
  return is_number(tensor) && std::ranges::none_of(call.arguments(), &c10::IValue::isTensorList);
}

c10::Device choose_device(const OperatorCall& call, std::optional<c10::Device> of_weight) {
  std::optional<c10::Device> written;
  std::optional<c10::Device> recent;
  std::optional<c10::Device> first;
  call.for_each_tensor([&](const at::Tensor& tensor, bool is_written) {
    if (is_written && !written) written = tensor.device();
    if (tensor.device() == last_weights_device && !is_number(tensor)) recent = tensor.device();
    if (!tensor.is_cpu() && !first) first = tensor.device();
  });
  return written.value_or(of_weight.value_or(recent.value_or(first.value_or(c10::kCPU))));
}

std::optional<c10::Device> device_of_largest_weight(const OperatorCall& call) {
  std::optional<c10::Device> device;
  std::int64_t largest = -1;
  call.for_each_tensor([&](const at::Tensor& tensor, bool /*is_written*/) {
    if (!provider_of(tensor) || is_number(tensor) || tensor.numel() <= largest) return;
    largest = tensor.numel();
    device = tensor.device();
  });
  return device;
}

}  // namespace

Routing::Routing() { ++live_routings; }
Routing::~Routing() { --live_routings; }
bool Routing::is_on() { return live_routings.load(std::memory_order_relaxed) > 0; }

bool spans_devices(const OperatorCall& call) {
  std::optional<c10::Device> seen;
  bool differ = false;
  bool has_meta = false;
  call.for_each_tensor([&](const at::Tensor& tensor, bool is_written) {
    if (may_stay(call, tensor) && !is_written) return;
    differ |= seen && seen != tensor.device();
    has_meta |= tensor.is_meta();
    seen = tensor.device();
  });
  return differ && !has_meta && !takes_any_devices(call.name()) &&
         call.name() != "aten::_pack_padded_sequence";
}

bool route(OperatorCall& call) {
  const std::optional<c10::Device> of_weight = device_of_largest_weight(call);
  if (of_weight) last_weights_device = of_weight;
  if (!spans_devices(call)) return false;

  const c10::Device device = choose_device(call, of_weight);
  const auto& formal = call.op().schema().arguments();
  std::vector<c10::IValue> arguments(call.arguments().begin(), call.arguments().end());
  bool has_moved = false;
  const auto move = [&](const at::Tensor& tensor) {
    if (tensor.device() == device || may_stay(call, tensor)) return tensor;
    has_moved = true;
    return tensor.to(device);
  };
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (call.writes_to(i) || stays_on_cpu(formal[i])) continue;
    arguments[i] = map_tensors(arguments[i], move).front();
  }
  if (has_moved) call.restart(std::move(arguments));
  return has_moved;
}

}  // namespace muster::core
