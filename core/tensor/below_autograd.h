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

}  // namespace muster::core
