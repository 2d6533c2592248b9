#include "core/tensor/below_autograd.h"

#include <torch/library.h>

#include <atomic>

namespace muster::core {
namespace {

std::atomic<BelowAutograd> for_sliced = nullptr;
thread_local BelowAutograd for_this_thread = nullptr;

void pass_below_autograd(const c10::OperatorHandle& op, c10::DispatchKeySet all_keys,
                         c10::Stack* stack) {
  const c10::DispatchKeySet keys =
      all_keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kSlicedKey);
  const BelowAutograd handler = for_this_thread != nullptr ? for_this_thread : for_sliced.load();
  handler != nullptr ? handler(op, keys, stack) : op.redispatchBoxed(keys, stack);
}

void register_fallback() {
  // Never destroyed: operators may still run while the process exits.
  [[maybe_unused]] static const torch::Library* const registration = [] {
    auto* library = new torch::Library(torch::Library::IMPL, "_", kSlicedKey, __FILE__, __LINE__);
    library->fallback(torch::CppFunction::makeFromBoxedFunction<&pass_below_autograd>());
    return library;
  }();
}

}  // namespace

void handle_sliced_tensors(BelowAutograd handler) {
  register_fallback();
  for_sliced = handler;
}

BelowAutogradScope::BelowAutogradScope(BelowAutograd handler) {
  register_fallback();
  for_this_thread = handler;
}

BelowAutogradScope::~BelowAutogradScope() { for_this_thread = nullptr; }

}  // namespace muster::core
