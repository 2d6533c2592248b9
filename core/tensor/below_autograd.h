#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "core/tensor/tensor_keys.h"

// The one fallback for `kSlicedKey`, which sliced tensors and runs without data both need.
namespace muster::core {

/// It gets the keys that remain below that one.
using BelowAutograd = void (*)(const c10::OperatorHandle&, c10::DispatchKeySet, c10::Stack*);

/// From now on, it gets the operators on tensors that have the key.
void handle_sliced_tensors(BelowAutograd handler);

/// While it lives, `handler` gets all operators of this thread instead.
class BelowAutogradScope {
 public:
  explicit BelowAutogradScope(BelowAutograd handler);
  BelowAutogradScope(const BelowAutogradScope&) = delete;
  BelowAutogradScope& operator=(const BelowAutogradScope&) = delete;
  ~BelowAutogradScope();

 private:
  c10::impl::IncludeDispatchKeyGuard included_{kSlicedKey};
};

/// Whether its kernel for that back end only calls other operators, which then come to a fallback
/// by themselves.
inline bool is_composite(const c10::OperatorHandle& op, c10::DispatchKey back_end) {
  return op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) &&
         !op.hasKernelForDispatchKey(back_end);
}

}  // namespace muster::core
