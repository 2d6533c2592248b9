#pragma once

#include <functional>
#include <optional>
#include <type_traits>
#include <utility>

namespace muster {
namespace detail {
void run_with_empty_weights(const std::function<void()>& body);
}  // namespace detail

/// Calls `make` and returns its result, with no memory spent on the tensors that it creates. What
/// would have filled them is recorded, and `Accelerator::prepare` replays it for those that no
/// checkpoint supplies. Random values follow `torch::manual_seed`, but are not the ones that the
/// same seed gives outside this function.
template <typename Factory>
std::invoke_result_t<Factory> init_empty_weights(Factory&& make) {
  std::optional<std::invoke_result_t<Factory>> made;
  detail::run_with_empty_weights([&] { made.emplace(std::forward<Factory>(make)()); });
  return std::move(made).value();
}

}  // namespace muster
