#include "core/torch/interceptor.h"

#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include "core/torch/recast.h"
#include "core/torch/storage.h"

namespace muster::core {
namespace {

thread_local const HandlerScope::Handler* current_handler = nullptr;

struct Use {
  std::shared_ptr<Provider> provider;
  at::Tensor tensor;
  bool is_written;
};

/// Each copy that autocast has made of a hollow tensor in the present operator, with its source.
using Casts = std::vector<std::pair<at::Tensor, at::Tensor>>;
thread_local Casts* current_casts = nullptr;

/// Autograd saves the cast copies of weights, which would add up to a whole model on each rank.
void run_and_forget_casts(OperatorCall& call) {
  Casts casts;
  {
    const auto restore = c10::make_scope_exit(
        [outer = std::exchange(current_casts, &casts)] { current_casts = outer; });
    call.decompose();
  }
  const NoInterception own_operators;
  for (const auto& [copy, source] : casts) {
    const bool is_returned =
        call.result().isTensor() && is_on(call.result().toTensor(), copy.storage());
    if (!is_returned) recast_on_use(copy, source);
  }
}

void fetch_and_run(OperatorCall& call, c10::ArrayRef<Use> uses) {
  std::size_t acquired = 0;
  const auto release = c10::make_scope_exit([&] {
    const NoInterception own_operators;
    for (const Use& use : uses.slice(0, acquired)) use.provider->release(use.is_written);
  });
  for (const NoInterception own_operators; acquired < uses.size(); ++acquired) {
    uses[acquired].provider->acquire(uses[acquired].tensor);
  }
  if (call.is_autocast() && !uses.empty() && c10::GradMode::is_enabled()) {
    run_and_forget_casts(call);
  } else if (current_casts != nullptr && !uses.empty() && call.name() == "aten::_to_copy") {
    call.run();
    current_casts->emplace_back(call.result().toTensor(), uses.front().tensor);
  } else {
    call.run();
  }
}

void intercept(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  OperatorCall call(op, keys, *stack);
  c10::SmallVector<Use, 4> uses;
  call.for_each_tensor([&](const at::Tensor& tensor, bool is_written) {
    if (auto provider = provider_of(tensor)) {
      uses.push_back({std::move(provider), tensor, is_written});
    }
  });

  if (uses.empty() && current_handler == nullptr) {
    if (!Provider::any_alive()) c10::impl::tls_set_dispatch_key_included(kInterceptKey, false);
    call.run();
    return;
  }
  const OperatorCall::Needs needs = call.needs();
  if (needs == OperatorCall::Needs::kDepends) {
    call.decompose();
    return;
  }
  if (current_handler != nullptr && *current_handler && (*current_handler)(call)) return;
  for (const Use& use : uses) {
    if (use.provider->take_over(call)) return;
  }
  if (needs == OperatorCall::Needs::kMetadata) uses.clear();
  fetch_and_run(call, uses);
}

}  // namespace

void intercept_this_thread() {
  // Never destroyed: operators may still run while the process exits.
  [[maybe_unused]] static const torch::Library* const registration = [] {
    auto* library =
        new torch::Library(torch::Library::IMPL, "_", kInterceptKey, __FILE__, __LINE__);
    library->fallback(torch::CppFunction::makeFromBoxedFunction<&intercept>());
    return library;
  }();
  c10::impl::tls_set_dispatch_key_included(kInterceptKey, true);
}

HandlerScope::HandlerScope(Handler handler)
    : handler_(std::move(handler)), outer_(current_handler) {
  intercept_this_thread();
  current_handler = &handler_;
}

HandlerScope::~HandlerScope() { current_handler = outer_; }

}  // namespace muster::core
