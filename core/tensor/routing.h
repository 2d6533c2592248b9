#pragma once

#include "core/tensor/operator_call.h"

// Note [Routing]
// An operator whose tensors are on several devices runs on one of them, and the other tensors are
// copied there by `to`, which autograd sees. That device is the first of these that applies:
// 1. that of the tensor which the operator changes;
// 2. that of its largest weight, which is a tensor with a `Provider`;
// 3. that on which this thread last used a weight, so that a residual follows the main path;
// 4. that of its first tensor which is not on the CPU.
namespace muster::core {

/// Intercepted operators are routed for as long as any of these lives.
class Routing {
 public:
  Routing();
  Routing(const Routing&) = delete;
  Routing& operator=(const Routing&) = delete;
  ~Routing();

  static bool is_on();
};

bool spans_devices(const OperatorCall& call);

/// Ends a call that spans devices, and then returns true.
bool route(OperatorCall& call);

}  // namespace muster::core
