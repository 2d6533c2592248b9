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

Tensors call_checkpointed(std::function<Tensors(const Tensors&)> function, const Tensors& inputs,
                          Tensors buffers);
bool checkpointing_is_on();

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

}  // namespace detail

/// Returns `block(arguments...)` and keeps none of its activations: the backward pass calls it
/// again, with the same random numbers and the same autocast.
///
/// `block` is a module's holder or pointer, or any function. It is copied, and what it refers to
/// must last until the backward pass. Gradients reach it only through the tensors that it returns.
/// A module's buffers, such as BatchNorm's statistics, change once; other side effects happen
/// twice.
///
/// Under FSDP it is collective, as is the block itself: inside a unit, all ranks must call it
/// equally often. Otherwise one rank alone may call it.
template <typename Block, typename... Arguments>
auto checkpoint(Block block, Arguments... arguments) {
  using Result = decltype(detail::call_block(block, arguments...));
  detail::Tensors buffers;
  if constexpr (std::constructible_from<ModuleRef, Block>) {
    buffers = ModuleRef(block).get().buffers();
  }
  std::tuple<Arguments...> given(std::move(arguments)...);
  const detail::Tensors inputs = detail::take_tensors(given);
  const auto shell = std::make_shared<std::optional<Result>>();
  const auto call = [=](const detail::Tensors& tensors) mutable {
    auto values = detail::with_tensors(given, tensors);
    shell->emplace(
        std::apply([&](auto&... each) { return detail::call_block(block, each...); }, values));
    return detail::take_tensors(shell->value());
  };
  const detail::Tensors results = detail::call_checkpointed(call, inputs, std::move(buffers));
  return detail::with_tensors(std::move(*shell).value(), results);
}

/// `checkpoint` if the job has activation checkpointing switched on, and else a plain call. It is
/// collective where that is.
template <typename Block, typename... Arguments>
auto maybe_checkpoint(Block block, Arguments... arguments) {
  if (detail::checkpointing_is_on()) return checkpoint(std::move(block), std::move(arguments)...);
  return detail::call_block(block, arguments...);
}

}  // namespace muster
