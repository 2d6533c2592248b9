#pragma once

#include <array>
#include <span>

#include "core/tensor/operator_call.h"

namespace muster::core {

/// Looks at a thread's operators for a while, and changes none. Once no observer is left, the
/// interceptor switches itself off again. The operators that an observer calls are not intercepted.
class Observer {
 public:
  Observer() = default;
  Observer(const Observer&) = delete;
  Observer& operator=(const Observer&) = delete;
  /// It must outlive all other threads that it observes.
  virtual ~Observer();

  /// From now until it is done.
  void observe_this_thread();

  virtual bool is_done() const = 0;
  /// Returns whether it wants to see the results.
  virtual bool before(const OperatorCall& call) = 0;
  virtual void after(const c10::IValue& /*result*/) {}

  /// Whether this thread has one.
  static bool any();

  /// For one thread. An array, because operators may still run while a thread's objects go.
  using List = std::array<Observer*, 4>;
};

/// For the interceptor: it lives for as long as the operator runs.
class ObservedCall {
 public:
  ObservedCall(const OperatorCall& call, const c10::Stack& stack);
  ObservedCall(const ObservedCall&) = delete;
  ObservedCall& operator=(const ObservedCall&) = delete;
  ~ObservedCall();

 private:
  const c10::OperatorHandle& op_;
  const c10::Stack& stack_;
  Observer::List waiting_{};
  int exceptions_ = 0;
};

}  // namespace muster::core
