#include "core/tensor/interceptor.h"

#include <ATen/Parallel.h>
#include <ATen/autocast_mode.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <algorithm>
#include <atomic>

#include "core/tensor/observer.h"
#include "core/tensor/recast.h"
#include "core/tensor/routing.h"
#include "core/tensor/storage.h"

namespace muster::core {
namespace {

thread_local const HandlerScope::Handler* current_handler = nullptr;

std::atomic<std::uint64_t> operators_started = 0;
std::atomic<std::uint64_t> operators_ended = 0;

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
    const bool is_hollow = provider_of(copy) != nullptr;
    if (is_returned && is_hollow) cast_now(copy);
    if (!is_returned && !is_hollow) recast_on_use(copy, source);
  }
}

/// Ends the call, and returns true, if it is autocast's cast of a tensor whose provider may have
/// the result already.
bool leave_cast_to_provider(OperatorCall& call, c10::ArrayRef<Use> uses) {
  if (current_casts == nullptr || uses.empty() || call.name() != "aten::_to_copy") return false;
  const at::Tensor& source = uses.front().tensor;
  const std::optional<at::ScalarType> half_type = uses.front().provider->half_type();
  // After the type come the layout, the device, pinning, `non_blocking` and the memory format.
  const auto arguments = call.arguments();
  const bool only_converts =
      half_type && arguments[1].toOptional<at::ScalarType>() == half_type &&
      arguments[3].toOptional<c10::Device>().value_or(source.device()) == source.device() &&
      arguments[6].isNone();
  const bool is_plain = source.scalar_type() == at::kFloat && source.numel() > 0 &&
                        !source.is_inference() && !source.is_neg() &&
                        !source._fw_grad(/*level=*/0).defined();
  if (!only_converts || !is_plain) return false;
  const NoInterception own_operators;
  const at::Tensor copy = cast_on_use(source, *half_type);
  current_casts->emplace_back(copy, source);
  call.answer({copy});
  return true;
}

void fetch_and_run(OperatorCall& call, c10::ArrayRef<Use> uses) {
  if (leave_cast_to_provider(call, uses)) return;
  // LibTorch's own rules of autocast read a tensor only through further operators.
  const auto is_read_later = [&](const Use& use) {
    return call.is_autocast() && !use.is_written && use.provider->half_type() &&
           call.name().starts_with("aten::");
  };
  std::size_t acquired = 0;
  const auto release = c10::make_scope_exit([&] {
    const NoInterception own_operators;
    for (const Use& use : uses.slice(0, acquired)) use.provider->release(use.is_written);
  });
  for (const NoInterception own_operators; acquired < uses.size(); ++acquired) {
    const Use& use = uses[acquired];
    is_read_later(use) ? use.provider->reserve(use.tensor) : use.provider->acquire(use.tensor);
  }
  for (const Use& use : uses) use.provider->before_run();
  // Autocast's cache would keep a copy of every weight.
  const bool had_cache =
      !uses.empty() && call.is_autocast() && at::autocast::is_autocast_cache_enabled();
  if (had_cache) at::autocast::set_autocast_cache_enabled(false);
  const auto restore = c10::make_scope_exit([&] {
    if (had_cache) at::autocast::set_autocast_cache_enabled(true);
  });
  if (call.is_autocast() && !uses.empty() &&
      (c10::GradMode::is_enabled() || std::ranges::any_of(uses, is_read_later))) {
    run_and_forget_casts(call);
  } else if (current_casts != nullptr && !uses.empty() && call.name() == "aten::_to_copy") {
    call.run();
    current_casts->emplace_back(call.result().toTensor(), uses.front().tensor);
  } else {
    call.run();
  }
  for (const Use& use : uses) use.provider->after_run();
}

void intercept(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  operators_started.fetch_add(1, std::memory_order_relaxed);
  const auto count =
      c10::make_scope_exit([] { operators_ended.fetch_add(1, std::memory_order_release); });
  OperatorCall call(op, keys, *stack);
  const ObservedCall observed(call, *stack);
  c10::SmallVector<Use, 4> uses;
  call.for_each_tensor([&](const at::Tensor& tensor, bool is_written) {
    if (auto provider = provider_of(tensor)) {
      uses.push_back({std::move(provider), tensor, is_written});
    }
  });

  const bool must_route = Routing::is_on() && spans_devices(call);
  if (uses.empty() && current_handler == nullptr && !must_route) {
    if (!Provider::any_alive() && !Observer::any()) {
      c10::impl::tls_set_dispatch_key_included(kInterceptKey, false);
    }
    call.run();
    return;
  }
  // A tensor may have brought this thread here. LibTorch's own workers need no more than that.
  if (!uses.empty() && !at::in_parallel_region()) {
    c10::impl::tls_set_dispatch_key_included(kInterceptKey, true);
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
  if (needs == OperatorCall::Needs::kMetadata) {
    uses.clear();
  } else if (Routing::is_on() && route(call)) {
    return;
  }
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

void intercept_wherever_used(const at::Tensor& tensor) {
  intercept_this_thread();
  keys_of(tensor) = tensor.key_set().add(kInterceptKey);
}

std::optional<std::uint64_t> operators_so_far() {
  const std::uint64_t ended = operators_ended.load(std::memory_order_acquire);
  if (operators_started.load(std::memory_order_relaxed) != ended) return std::nullopt;
  return ended;
}

HandlerScope::HandlerScope(Handler handler)
    : handler_(std::move(handler)), outer_(current_handler) {
  intercept_this_thread();
  current_handler = &handler_;
}

HandlerScope::~HandlerScope() { current_handler = outer_; }

}  // namespace muster::core
