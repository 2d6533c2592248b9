#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "core/tensor/operator_call.h"

// Fetch on use: every operator passes through here, and hollow arguments are filled before it runs.
// See Note [Hollow tensors].
namespace muster::core {

/// Intercepts this thread's operators from now on, for as long as any `Provider` is alive.
void intercept_this_thread();

/// Intercepts operators on this tensor, and on views of it, on any thread and from then on.
void intercept_wherever_used(const at::Tensor& tensor);

/// Counts the intercepted operators of all threads. Empty while one is running.
std::optional<std::uint64_t> operators_so_far();

/// While it lives, `handler` sees this thread's operators first, and returns true if it ended the
/// call. An empty handler suspends an outer one.
class HandlerScope {
 public:
  using Handler = std::function<bool(OperatorCall&)>;

  explicit HandlerScope(Handler handler);
  HandlerScope(const HandlerScope&) = delete;
  HandlerScope& operator=(const HandlerScope&) = delete;
  ~HandlerScope();

 private:
  Handler handler_;
  const Handler* outer_;
};

}  // namespace muster::core
