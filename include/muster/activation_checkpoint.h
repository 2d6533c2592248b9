#pragma once

#include <ATen/ops/empty.h>
#include <muster/detail/walk.h>
#include <muster/module_ref.h>

#include <functional>
#include <optional>
#include <tuple>
#include <vector>

namespace muster {
namespace detail {

using Tensors = std::vector<at::Tensor>;

/// Calls `first` now, and `again` in the backward pass. Each returns its result's tensors. Unless
/// `is_forced`, the block follows the setting of the accelerator whose parameters it uses.
void call_checkpointed(std::function<Tensors()> first, std::function<Tensors(const Tensors&)> again,
                       Tensors inputs, Tensors buffers, bool is_forced);
/// For any accelerator.
bool checkpointing_is_on();

template <typename Value>
Tensors tensors_in(Value& value) {
  Tensors tensors;
  walk<IsTensor>(
      value, [&](at::Tensor& tensor, const std::string& /*path*/) { tensors.push_back(tensor); });
  return tensors;
}

/// Leaves empty ones in their places, so that `value` holds no memory and no graph.
template <typename Value>
Tensors take_tensors(Value& value) {
  Tensors tensors;
  walk<IsTensor>(value, [&](at::Tensor& tensor, const std::string& /*path*/) {
    tensors.push_back(std::exchange(tensor, at::empty({0})));
  });
  return tensors;
}

template <typename Value>
Value with_tensors(Value value, const Tensors& tensors) {
  auto next = tensors.begin();
  walk<IsTensor>(value, [&](at::Tensor& tensor, const std::string& /*path*/) { tensor = *next++; });
  return value;
}

template <typename Block, typename... Arguments>
auto call_block(Block& block, Arguments&... arguments) {
  if constexpr (requires { block->forward(arguments...); }) {
    return block->forward(arguments...);
  } else {
    return std::invoke(block, arguments...);
  }
}

/// The block's result as a tuple, which is empty if it returns nothing.
template <typename Block, typename... Arguments>
auto results_of(Block& block, std::tuple<Arguments...>& arguments) {
  const auto call = [&](Arguments&... each) { return call_block(block, each...); };
  if constexpr (std::is_void_v<decltype(std::apply(call, arguments))>) {
    std::apply(call, arguments);
    return std::tuple<>();
  } else {
    return std::tuple<decltype(std::apply(call, arguments))>(std::apply(call, arguments));
  }
}

template <typename Block, typename... Arguments>
auto checkpoint_block(bool is_forced, Block& block, std::tuple<Arguments...> arguments) {
  Tensors buffers;
  if constexpr (std::constructible_from<ModuleRef, Block>) {
    buffers = ModuleRef(block).get().buffers();
  }
  std::tuple<Arguments...> others = arguments;
  Tensors inputs = take_tensors(others);
  // A function with state of its own starts each call as it started the first.
  auto again = [original = block, others = std::move(others)](const Tensors& tensors) {
    Block copy = original;
    auto values = with_tensors(others, tensors);
    auto results = results_of(copy, values);
    return tensors_in(results);
  };
  std::optional<decltype(results_of(block, arguments))> kept;
  const auto first = [&] { return tensors_in(kept.emplace(results_of(block, arguments))); };
  call_checkpointed(first, std::move(again), std::move(inputs), std::move(buffers), is_forced);
  if constexpr (std::tuple_size_v < typename decltype(kept)::value_type >> 0) {
    return std::get<0>(std::move(kept).value());
  }
}

}  // namespace detail

/// Returns `block(arguments...)` and keeps none of its activations: the backward pass calls it
/// again, with the same random numbers and the same autocast. The gradients are those of a plain
/// call, and tensors that the block changes, such as BatchNorm's statistics, change once.
///
/// `block` is a module's holder or pointer, or any function. It is copied, and what it refers to
/// must last until the backward pass. If it computes something else then, that is an error.
///
/// Under FSDP it is collective, as is the block itself. Otherwise one rank alone may call it.
template <typename Block, typename... Arguments>
auto checkpoint(Block block, Arguments... arguments) {
  return detail::checkpoint_block(/*is_forced=*/true, block,
                                  std::tuple<Arguments...>(std::move(arguments)...));
}

/// `checkpoint` if the accelerator that prepared the block has activation checkpointing switched
/// on, and else a plain call. It is collective where that is.
template <typename Block, typename... Arguments>
auto maybe_checkpoint(Block block, Arguments... arguments) {
  if (!detail::checkpointing_is_on()) return detail::call_block(block, arguments...);
  return detail::checkpoint_block(/*is_forced=*/false, block,
                                  std::tuple<Arguments...>(std::move(arguments)...));
}

}  // namespace muster
