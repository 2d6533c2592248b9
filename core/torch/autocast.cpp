#include "core/torch/autocast.h"

#include <ATen/autocast_mode.h>
#include <torch/library.h>

#include "core/half_types.h"
#include "core/tensor/operator_call.h"
#include "core/torch/quiet_override.h"

namespace muster::core {
namespace {

/// That of the innermost `AutocastScope`.
thread_local bool scope_is_on = false;

void call_in_float32(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  OperatorCall call(op, keys, *stack);
  call.restart(map_tensors(call.arguments(), [](const at::Tensor& tensor) {
    return is_half_type(tensor.scalar_type()) ? tensor.to(at::kFloat) : tensor;
  }));
}

void heed_models(bool heeds) {
  for (const c10::DispatchKey key : {kBf16Key, kFp16Key}) {
    c10::impl::tls_set_dispatch_key_excluded(key, !heeds);
  }
}

}  // namespace

std::optional<c10::ScalarType> autocast_type(c10::DeviceType device) {
  if (!at::autocast::is_autocast_enabled(device)) return std::nullopt;
  return at::autocast::get_autocast_dtype(device);
}

// A rule switches autocast off for the operators that it calls.
bool is_in_autocast_rule(c10::DeviceType device) { return scope_is_on && !autocast_type(device); }

void set_autocast_type(c10::DeviceType device, std::optional<c10::ScalarType> dtype) {
  at::autocast::set_autocast_enabled(device, dtype.has_value());
  if (!dtype) return;
  at::autocast::set_autocast_dtype(device, *dtype);
  at::autocast::set_autocast_cache_enabled(false);
}

void autocast_losses_to_float32(c10::DeviceType device) {
  static std::atomic<bool> is_done = false;
  if (device == c10::kCPU || is_done.exchange(true)) return;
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

AutocastState AutocastState::of_this_thread(c10::DeviceType device) {
  return {autocast_type(device), !c10::impl::tls_is_dispatch_key_excluded(kBf16Key)};
}

AutocastScope::AutocastScope(c10::DeviceType device, std::optional<c10::ScalarType> dtype)
    : AutocastScope(
          device,
          AutocastState{dtype, dtype && AutocastState::of_this_thread(device).heeds_models}) {}

AutocastScope::AutocastScope(c10::DeviceType device, const AutocastState& state)
    : device_(device),
      outer_(AutocastState::of_this_thread(device)),
      outer_dtype_(at::autocast::get_autocast_dtype(device)),
      had_cache_(at::autocast::is_autocast_cache_enabled()),
      has_switched_models_(state.heeds_models != outer_.heeds_models) {
  outer_was_on_ = std::exchange(scope_is_on, state.dtype.has_value());
  set_autocast_type(device, state.dtype);
  if (has_switched_models_) heed_models(state.heeds_models);
}

AutocastScope::~AutocastScope() {
  scope_is_on = outer_was_on_;
  at::autocast::set_autocast_enabled(device_, outer_.dtype.has_value());
  at::autocast::set_autocast_dtype(device_, outer_dtype_);
  at::autocast::set_autocast_cache_enabled(had_cache_);
  if (has_switched_models_) heed_models(outer_.heeds_models);
}

}  // namespace muster::core
