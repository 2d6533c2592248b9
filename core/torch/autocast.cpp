#include "core/torch/autocast.h"

#include <ATen/autocast_mode.h>
#include <torch/library.h>

#include "core/torch/operator_call.h"
#include "core/torch/quiet_override.h"

namespace muster::core {
namespace {

void call_in_float32(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  OperatorCall call(op, keys, *stack);
  call.restart(map_tensors(call.arguments(), [](const at::Tensor& tensor) {
    const bool is_half = tensor.scalar_type() == at::kBFloat16 || tensor.scalar_type() == at::kHalf;
    return is_half ? tensor.to(at::kFloat) : tensor;
  }));
}

}  // namespace

std::optional<c10::ScalarType> autocast_type(c10::DeviceType device) {
  if (!at::autocast::is_autocast_enabled(device)) return std::nullopt;
  return at::autocast::get_autocast_dtype(device);
}

void set_autocast_type(c10::DeviceType device, std::optional<c10::ScalarType> dtype) {
  at::autocast::set_autocast_enabled(device, dtype.has_value());
  if (!dtype) return;
  at::autocast::set_autocast_dtype(device, *dtype);
  at::autocast::set_autocast_cache_enabled(false);
}

void autocast_losses_to_float32(c10::DeviceType device) {
  if (device == c10::kCPU) return;
  const QuietOverride quiet;
  // Never destroyed: operators may still run while the process exits.
  static auto* const rules = new torch::Library(
      torch::Library::IMPL, "aten",
      at::autocast::get_autocast_dispatch_key_from_device_type(device), __FILE__, __LINE__);
  for (const char* name :
       {"binary_cross_entropy", "cross_entropy_loss", "ctc_loss.IntList", "ctc_loss.Tensor"}) {
    rules->impl(name, torch::CppFunction::makeFromBoxedFunction<&call_in_float32>());
  }
}

AutocastScope::AutocastScope(c10::DeviceType device, std::optional<c10::ScalarType> dtype)
    : device_(device),
      outer_type_(autocast_type(device)),
      had_cache_(at::autocast::is_autocast_cache_enabled()) {
  set_autocast_type(device, dtype);
}

AutocastScope::~AutocastScope() {
  set_autocast_type(device_, outer_type_);
  at::autocast::set_autocast_cache_enabled(had_cache_);
}

}  // namespace muster::core
