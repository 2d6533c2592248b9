#include "apps/train/dataset.h"

#include <fmt/format.h>
#include <muster/error.h>

#include <algorithm>
#include <cmath>
#include <span>

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace muster::train {
namespace {

/// Its row i is `row_of(i)` of the whole.
Dataset part_of(const Dataset& whole, std::int64_t rows,
                const std::function<std::int64_t(std::int64_t)>& row_of) {
  Dataset part{static_cast<std::size_t>(rows)};
  part.select = [select = whole.select, row_of](const at::Tensor& numbers) {
    const at::Tensor mapped = numbers.clone();
    for (std::int64_t& row : std::span(mapped.mutable_data_ptr<std::int64_t>(), mapped.numel())) {
      row = row_of(row);
    }
    return select(mapped);
  };
  part.fingerprint = [fingerprint = whole.fingerprint, rows] {
    return fmt::format("{} of {}", rows, fingerprint());
  };
  if (whole.padded_length) {
    part.padded_length = [length = whole.padded_length, row_of](std::int64_t row) {
      return length(row_of(row));
    };
  }
  return part;
}

}  // namespace

std::uint64_t checksum_of(const std::vector<at::Tensor>& tensors) {
  XXH64_hash_t checksum = 0;
  for (const at::Tensor& part : tensors) {
    if (!part.defined()) continue;
    checksum = XXH3_64bits_withSeed(part.const_data_ptr(), part.nbytes(), checksum);
  }
  return checksum;
}

Dataset hold_out(Dataset& dataset, double share) {
  const auto all = static_cast<std::int64_t>(dataset.rows);
  const std::int64_t held =
      std::max<std::int64_t>(std::llround(share * static_cast<double>(all)), 1);
  if (held >= all) {
    throw Error(fmt::format("--eval-split {} leaves none of the {} rows to train on; lower it",
                            share, all));
  }
  // The rows are cut into as many stretches as are held out, and a hash picks one row of each.
  const auto held_row = [=](std::int64_t stretch) {
    const std::int64_t first = stretch * all / held;
    const auto size = static_cast<std::uint64_t>(((stretch + 1) * all / held) - first);
    return first + static_cast<std::int64_t>(XXH3_64bits(&stretch, sizeof(stretch)) % size);
  };
  Dataset held_out = part_of(dataset, held, held_row);
  dataset = part_of(dataset, all - held, [=](std::int64_t row) {
    const std::int64_t stretch = (((row + 1) * held) - 1) / (all - held);
    return row + stretch + (row + stretch >= held_row(stretch) ? 1 : 0);
  });
  return held_out;
}

void LengthSampler::reset(std::optional<std::size_t> /*size*/) {
  // Few enough that a batch is still a random one.
  constexpr std::int64_t kBatchesSortedTogether = 50;
  const at::Tensor order = at::randperm(rows_, at::kLong);
  // The short batch stays the last.
  const at::Tensor in_full_batches = order.narrow(0, 0, rows_ / batch_ * batch_);
  for (const at::Tensor& group : in_full_batches.split(batch_ * kBatchesSortedTogether)) {
    std::ranges::stable_sort(std::span(group.mutable_data_ptr<std::int64_t>(), group.numel()), {},
                             length_);
  }
  const at::Tensor batches = in_full_batches.view({rows_ / batch_, batch_});
  batches.copy_(batches.index_select(0, at::randperm(batches.size(0), at::kLong)));
  const auto* first = order.const_data_ptr<std::int64_t>();
  order_.emplace(first, first + rows_);
}

}  // namespace muster::train
