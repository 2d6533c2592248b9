#pragma once

#include <concepts>
#include <cstddef>
#include <optional>
#include <vector>

// What can be prepared as data. LibTorch's own datasets all can. A `std::vector` that `get_batch`
// returns is a list of examples, and anything else is a whole batch.
namespace muster {
namespace detail {

template <typename T>
concept Sized = requires(T& dataset) {
  { dataset.size() } -> std::convertible_to<std::optional<std::size_t>>;
};
template <typename T>
concept ReadsIndices =
    requires(T& dataset, const std::vector<std::size_t>& indices) { dataset.get_batch(indices); };
template <typename T>
concept ReadsCount = requires(T& dataset, std::size_t count) { dataset.get_batch(count); };

}  // namespace detail

/// It has `size()`, and `get_batch(indices)` or `get(index)`.
template <typename T>
concept IndexedDataset =
    detail::Sized<T> &&
    (detail::ReadsIndices<T> || requires(T& dataset, std::size_t index) { dataset.get(index); });

/// It has `get_batch(count)` or `next()`, which give an empty `std::optional` at the end. Its
/// `reset()`, if it has one, starts each epoch.
template <typename T>
concept StreamDataset = !IndexedDataset<T> && !detail::ReadsIndices<T> &&
                        (detail::ReadsCount<T> || requires(T& dataset) { *dataset.next(); });

/// What `prepare` takes as data.
template <typename T>
concept Dataset = IndexedDataset<T> || StreamDataset<T>;

}  // namespace muster
