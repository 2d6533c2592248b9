#include "core/autograd/gradient_guard.h"

#include <ATen/SparseTensorImpl.h>
#include <torch/library.h>

#include <mutex>
#include <unordered_map>

#include "base/fail.h"
#include "core/tensor/operator_call.h"

namespace muster::core {
namespace {

/// By storage, because `data()` is another tensor, which may keep the key after its guard has gone.
struct Guarded {
  std::mutex mutex;
  std::unordered_map<const void*, GradientGuard::Reason> reasons;

  static Guarded& all() {
    static auto* const guarded = new Guarded;
    return *guarded;
  }
};

const void* memory_of(const at::Tensor& tensor) {
  if (!tensor.is_sparse()) {
    return tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
  }
  return memory_of(
      static_cast<const at::SparseTensorImpl*>(tensor.unsafeGetTensorImpl())->values());
}

std::optional<GradientGuard::Reason> reason_to_guard(const at::Tensor& tensor) {
  Guarded& guarded = Guarded::all();
  const std::scoped_lock lock(guarded.mutex);
  const auto found = guarded.reasons.find(memory_of(tensor));
  return found == guarded.reasons.end() ? std::nullopt : std::optional(found->second);
}

/// Returns whether it has ended the call.
bool guard_call(OperatorCall& call) {
  const bool clamps = call.name() == "aten::clamp_";
  const bool zeroes = call.name() == "aten::zero_";
  const bool rescales = call.name() == "aten::mul_" && (!call.arguments()[1].isTensor() ||
                                                        call.arguments()[1].toTensor().dim() == 0);
  if (!clamps && !zeroes && !rescales) return false;
  const at::Tensor gradient = call.arguments().front().toTensor();
  const auto reason = reason_to_guard(gradient);
  if (reason == GradientGuard::Reason::kMayHaveOverflowed && clamps) {
    constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
    gradient.nan_to_num_(kNan, kNan, kNan);
  }
  if (!reason || reason == GradientGuard::Reason::kMayHaveOverflowed) return false;
  if (zeroes) {
    fail(
        "a gradient was zeroed in the middle of an accumulation window. Clear through the "
        "optimizer's zero_grad(), which waits for the window's end");
  }
  if (reason != GradientGuard::Reason::kUnfinished) return false;
  call.answer({gradient});
  return true;
}

void run_guarded(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard inner_operators(kGuardKey);
  OperatorCall call(op, keys, *stack);
  if (!guard_call(call)) op.redispatchBoxed(keys - c10::DispatchKeySet(kGuardKey), stack);
}

}  // namespace

GradientGuard::GradientGuard(std::vector<at::Tensor> gradients, Reason reason)
    : gradients_(std::move(gradients)) {
  // Never destroyed: operators may still run while the process exits.
  [[maybe_unused]] static const torch::Library* const registration = [] {
    auto* library = new torch::Library(torch::Library::IMPL, "_", kGuardKey, __FILE__, __LINE__);
    library->fallback(torch::CppFunction::makeFromBoxedFunction<&run_guarded>());
    return library;
  }();
  Guarded& guarded = Guarded::all();
  const std::scoped_lock lock(guarded.mutex);
  for (const at::Tensor& gradient : gradients_) {
    keys_of(gradient) = gradient.key_set().add(kGuardKey);
    guarded.reasons[storages_.emplace_back(memory_of(gradient))] = reason;
  }
}

bool GradientGuard::covers(const at::Tensor& gradient) {
  return reason_to_guard(gradient).has_value();
}

GradientGuard::~GradientGuard() {
  Guarded& guarded = Guarded::all();
  const std::scoped_lock lock(guarded.mutex);
  for (const void* storage : storages_) guarded.reasons.erase(storage);
  for (const at::Tensor& gradient : gradients_) {
    keys_of(gradient) = gradient.key_set() - c10::DispatchKeySet(kGuardKey);
  }
}

}  // namespace muster::core
