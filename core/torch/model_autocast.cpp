#include "core/torch/model_autocast.h"

#include <ATen/autocast_mode.h>
#include <torch/library.h>

#include "core/tensor/tensor_keys.h"
#include "core/torch/autocast.h"

namespace muster::core {
namespace {

std::optional<c10::DeviceType> autocast_device(c10::DispatchKeySet keys) {
  switch (keys.highestBackendKey()) {
    case c10::BackendComponent::CPUBit:
      return c10::kCPU;
    case c10::BackendComponent::CUDABit:
      return c10::kCUDA;
    case c10::BackendComponent::PrivateUse1Bit:
      return c10::kPrivateUse1;
    default:
      return std::nullopt;
  }
}

/// The key of the operator's rule for that device, if it has one.
c10::DispatchKeySet rule_key(const c10::OperatorHandle& op, std::optional<c10::DeviceType> device) {
  if (!device) return {};
  const c10::DispatchKey key = at::autocast::get_autocast_dispatch_key_from_device_type(*device);
  return op.hasKernelForDispatchKey(key) ? c10::DispatchKeySet(key) : c10::DispatchKeySet();
}

c10::ScalarType half_type_in(c10::DispatchKeySet keys) {
  return keys.has(kFp16Key) ? at::kHalf : at::kBFloat16;
}

/// These are how a program takes values out of a model, for a metric or a copy.
bool takes_values_out(std::string_view name) {
  return name == "aten::to" || name == "aten::_to_copy" || name == "aten::detach" ||
         name == "aten::clone";
}

void hand_on(const c10::IValue& value, const c10::OperatorHandle& op, c10::ScalarType dtype) {
  if (value.isTensorList()) {
    for (const c10::IValue& element : value.toListRef()) hand_on(element, op, dtype);
  }
  if (!value.isTensor() || !value.toTensor().defined()) return;
  const at::Tensor& result = value.toTensor();
  if (!result.is_floating_point()) return;
  // A half needs autocast to meet anything in float32, wherever it goes.
  if (at::isReducedFloatingType(result.scalar_type())) {
    set_model_autocast(result, dtype);
    return;
  }
  const bool is_new = result.use_count() == 1;
  if (takes_values_out(op.operator_name().name)) {
    if (is_new) set_model_autocast(result, std::nullopt);
  } else if (is_new || !result.is_leaf()) {
    // An old tensor that is written to, such as an average of the weights, stays the program's.
    set_model_autocast(result, dtype);
  }
}

void run_under_autocast(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                        c10::Stack* stack) {
  const c10::ScalarType dtype = half_type_in(keys);
  {
    const std::optional<c10::DeviceType> device = autocast_device(keys);
    std::optional<AutocastScope> autocast;
    // A scope of the program's own has the say.
    if (device && !autocast_type(*device)) autocast.emplace(*device, dtype);
    const c10::impl::ExcludeDispatchKeyGuard inner_operators(kPrecisionKeys);
    const c10::DispatchKeySet rule = autocast ? rule_key(op, device) : c10::DispatchKeySet();
    op.redispatchBoxed((keys - kPrecisionKeys) | rule, stack);
  }
  for (const c10::IValue& result : std::span(*stack).last(op.schema().returns().size())) {
    hand_on(result, op, dtype);
  }
}

}  // namespace

void set_model_autocast(const at::Tensor& tensor, std::optional<c10::ScalarType> dtype) {
  c10::DispatchKeySet keys = tensor.key_set() - kPrecisionKeys;
  if (dtype) keys = keys.add(dtype == at::kHalf ? kFp16Key : kBf16Key);
  // Other threads may be reading a parameter's.
  if (keys != tensor.key_set()) keys_of(tensor) = keys;
}

void heed_model_autocast() {
  for (const c10::DispatchKey key : {kBf16Key, kFp16Key}) {
    c10::impl::tls_set_dispatch_key_excluded(key, false);
  }
  // Never destroyed: operators may still run while the process exits.
  [[maybe_unused]] static const auto registrations = [] {
    const auto add = [](c10::DispatchKey key) {
      auto* library = new torch::Library(torch::Library::IMPL, "_", key, __FILE__, __LINE__);
      library->fallback(torch::CppFunction::makeFromBoxedFunction<&run_under_autocast>());
      return library;
    };
    return std::array{add(kBf16Key), add(kFp16Key)};
  }();
}

std::optional<c10::ScalarType> autocast_type_for(const at::Tensor& input,
                                                 const at::Tensor& weight) {
  if (const auto of_thread = autocast_type(input.device().type())) return of_thread;
  const c10::DispatchKeySet keys =
      (input.key_set() | weight.key_set()) - c10::impl::tls_local_dispatch_key_set().excluded_;
  return keys.has_any(kPrecisionKeys) ? std::optional(half_type_in(keys)) : std::nullopt;
}

bool is_autocast_call(const c10::OperatorHandle& op, c10::DispatchKeySet keys) {
  return keys.has_any(c10::autocast_dispatch_keyset - kPrecisionKeys) ||
         (keys.has_any(kPrecisionKeys) && !rule_key(op, autocast_device(keys)).empty());
}

}  // namespace muster::core
