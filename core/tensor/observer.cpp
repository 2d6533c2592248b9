#include "core/tensor/observer.h"

#include <algorithm>
#include <exception>

#include "core/tensor/interceptor.h"

namespace muster::core {
namespace {

thread_local Observer::List thread_observers{};

}  // namespace

Observer::~Observer() {
  for (Observer*& observer : thread_observers) {
    if (observer == this) observer = nullptr;
  }
}

void Observer::observe_this_thread() {
  intercept_this_thread();
  if (std::ranges::count(thread_observers, this) > 0) return;
  auto* const place = std::ranges::find(thread_observers, nullptr);
  TORCH_INTERNAL_ASSERT(place != thread_observers.end());
  *place = this;
}

bool Observer::any() { return thread_observers != List{}; }

ObservedCall::ObservedCall(const OperatorCall& call, const c10::Stack& stack)
    : op_(call.op()), stack_(stack) {
  for (std::size_t i = 0; i < thread_observers.size(); ++i) {
    Observer*& observer = thread_observers.at(i);
    if (observer != nullptr && observer->is_done()) observer = nullptr;
    if (observer == nullptr) continue;
    const NoInterception own_operators;
    if (observer->before(call)) waiting_.at(i) = observer;
    exceptions_ = std::uncaught_exceptions();
  }
}

ObservedCall::~ObservedCall() {
  for (Observer* observer : waiting_) {
    if (observer == nullptr || std::uncaught_exceptions() != exceptions_) continue;
    const NoInterception own_operators;
    for (const c10::IValue& result : std::span(stack_).last(op_.schema().returns().size())) {
      observer->after(result);
    }
  }
}

}  // namespace muster::core
