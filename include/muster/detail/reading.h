#pragma once

#include <muster/dataset.h>
#include <muster/detail/nested.h>
#include <torch/data/datasets/map.h>
#include <torch/data/datasets/shared.h>

// One way to read each of the forms that a dataset can have.
namespace muster::detail {

template <typename T>
inline constexpr bool kHasReset = requires(T& dataset) { dataset.reset(); };
// These two declare `reset` even if what they wrap has none.
template <typename Inner, typename Transform>
inline constexpr bool kHasReset<torch::data::datasets::MapDataset<Inner, Transform>> =
    kHasReset<Inner>;
template <typename Inner>
inline constexpr bool kHasReset<torch::data::datasets::SharedBatchDataset<Inner>> =
    kHasReset<Inner>;

/// Calls `set_epoch` if the dataset, or what it wraps, has one.
template <typename T>
void tell_epoch([[maybe_unused]] T& dataset, [[maybe_unused]] std::uint64_t epoch) {
  if constexpr (requires { dataset.set_epoch(epoch); }) {
    dataset.set_epoch(epoch);
  } else if constexpr (kIs<T, torch::data::datasets::MapDataset>) {
    tell_epoch(const_cast<typename T::DatasetType&>(dataset.dataset()), epoch);
  } else if constexpr (kIs<T, torch::data::datasets::SharedBatchDataset>) {
    tell_epoch(*dataset, epoch);
  }
}

template <typename T>
concept EndsAtSize = StreamDataset<T> && ReadsCount<T> &&
                     !kIs<decltype(std::declval<T&>().get_batch(std::size_t{})), std::optional>;

template <IndexedDataset T>
auto read_examples(T& dataset, const std::vector<std::size_t>& indices) {
  if constexpr (ReadsIndices<T>) {
    return dataset.get_batch(indices);
  } else {
    std::vector<std::remove_cvref_t<decltype(dataset.get(std::size_t{}))>> examples;
    examples.reserve(indices.size());
    for (const std::size_t index : indices) examples.push_back(dataset.get(index));
    return examples;
  }
}

/// Gives a `std::optional`.
template <StreamDataset T>
auto read_examples(T& dataset, std::size_t count) {
  if constexpr (ReadsCount<T>) {
    return std::optional(dataset.get_batch(count));
  } else {
    // One at a time, so that `next` is never called again after it has told of the end.
    std::vector<std::remove_cvref_t<decltype(*dataset.next())>> examples;
    if (auto example = dataset.next()) examples.push_back(std::move(*example));
    return std::optional(std::move(examples));
  }
}

template <IndexedDataset T>
auto examples_type(T& dataset) -> decltype(read_examples(dataset, std::vector<std::size_t>()));
template <StreamDataset T>
auto examples_type(T& dataset) ->
    typename decltype(read_examples(dataset, std::size_t{}))::value_type;

/// What a collate function is given.
template <Dataset T>
using ExamplesOf = decltype(examples_type(std::declval<T&>()));

template <Dataset T, typename Collate>
using BatchOf = std::remove_cvref_t<std::invoke_result_t<Collate&, ExamplesOf<T>>>;

}  // namespace muster::detail
