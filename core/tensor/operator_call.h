#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <cstdint>
#include <functional>
#include <span>
#include <string_view>

#include "core/tensor/tensor_keys.h"
#include "core/torch/model_autocast.h"

namespace muster::core {

/// One intercepted call of a LibTorch operator.
class OperatorCall {
 public:
  /// What the operator needs of its tensors.
  enum class Needs : std::uint8_t {
    kValues,
    /// Only shapes and types: a view, or a new tensor like another.
    kMetadata,
    /// It is made of other operators, and is a view or a copy as the case may be (`to`, `reshape`).
    kDepends,
  };

  OperatorCall(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack& stack)
      : op_(op), keys_(keys), stack_(stack) {}

  const c10::OperatorHandle& op() const { return op_; }
  /// Without the overload, as in `aten::add`.
  std::string_view name() const { return op_.operator_name().name; }
  std::span<const c10::IValue> arguments() const;
  Needs needs() const;
  /// Whether autocast is on, and has a rule for the operator.
  bool is_autocast() const { return is_autocast_call(op_, keys_); }

  /// Whether the operator changes the argument at this position.
  bool writes_to(std::size_t argument) const;

  /// Calls `visit(tensor, is_written)` for each defined tensor, those in lists too.
  template <typename Visit>
  void for_each_tensor(const Visit& visit) const {
    const auto actual = arguments();
    for (std::size_t i = 0; i < actual.size(); ++i) {
      const auto visit_one = [&](const c10::IValue& value) {
        if (!value.isTensor() || !value.toTensor().defined()) return;
        visit(value.toTensor(), writes_to(i));
      };
      visit_one(actual[i]);
      if (!actual[i].isList()) continue;
      for (const c10::IValue& element : actual[i].toListRef()) visit_one(element);
    }
  }

  // Exactly one of the next four ends a call.

  /// Runs the operator. The operators that it calls in turn are not intercepted.
  void run();
  /// Runs the operator, and intercepts those that it calls.
  void decompose();
  /// Calls the operator anew, with these arguments.
  void restart(std::vector<c10::IValue> arguments);
  /// Skips the operator, and returns these in its place.
  void answer(std::vector<c10::IValue> results);

  /// After `run`, the last value that the operator returned.
  const c10::IValue& result() const { return stack_.back(); }

 private:
  const c10::OperatorHandle& op_;
  c10::DispatchKeySet keys_;
  c10::Stack& stack_;
};

/// A copy of `values` with each defined tensor, those in lists too, passed through `replace`.
std::vector<c10::IValue> map_tensors(c10::ArrayRef<c10::IValue> values,
                                     const std::function<at::Tensor(const at::Tensor&)>& replace);

/// While it lives, this thread's operators run as they would without Muster.
class NoInterception {
  c10::impl::ExcludeDispatchKeyGuard guard_{kPrecisionKeys.add(kInterceptKey).add(kGuardKey)};
};

}  // namespace muster::core
