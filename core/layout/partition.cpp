#include "core/layout/partition.h"

#include <algorithm>
#include <utility>

#include "base/fail.h"

namespace muster::core {

Partition Partition::even(std::int64_t size, int owners, int first_with_extra) {
  Partition partition;
  for (int owner = 0; owner < owners; ++owner) {
    const int turn = (owner + owners - (first_with_extra % owners)) % owners;
    partition.append((size / owners) + (turn < size % owners ? 1 : 0), owner);
  }
  return partition;
}

Partition Partition::zigzag(std::int64_t size, int owners) {
  Partition partition;
  const int chunks = 2 * owners;
  for (int chunk = 0; chunk < chunks; ++chunk) {
    partition.append((size / chunks) + (chunk < size % chunks ? 1 : 0),
                     std::min(chunk, chunks - 1 - chunk));
  }
  return partition;
}

std::vector<std::int64_t> Partition::numbers() const {
  std::vector<std::int64_t> numbers;
  for (const Run& run : runs_) numbers.insert(numbers.end(), {run.end, run.owner});
  return numbers;
}

Partition Partition::of_numbers(const std::vector<std::int64_t>& numbers) {
  Partition partition;
  for (std::size_t i = 0; i + 1 < numbers.size(); i += 2) {
    partition.runs_.push_back({numbers[i], static_cast<int>(numbers[i + 1])});
  }
  return partition;
}

void Partition::append(std::int64_t count, int owner) {
  if (count == 0) return;
  if (empty() || runs_.back().owner != owner) runs_.push_back({size(), owner});
  runs_.back().end += count;
}

void Partition::append(const Partition& other) {
  std::int64_t start = 0;
  for (const Run& run : other.runs_) append(run.end - std::exchange(start, run.end), run.owner);
}

std::int64_t Partition::count_of(int owner) const {
  std::int64_t count = 0;
  std::int64_t start = 0;
  for (const Run& run : runs_) {
    if (run.owner == owner) count += run.end - start;
    start = run.end;
  }
  return count;
}

std::vector<Range> Partition::ranges_of(int owner) const {
  std::vector<Range> ranges;
  std::int64_t start = 0;
  for (const Run& run : runs_) {
    if (run.owner == owner) ranges.push_back({start, run.end - start});
    start = run.end;
  }
  return ranges;
}

Partition Partition::scaled(std::int64_t factor) const {
  Partition result = *this;
  for (Run& run : result.runs_) run.end *= factor;
  return result;
}

Partition Partition::shortest_period() const {
  if (runs_.size() < 4) return *this;
  // Where a period ends with the owner that it starts with, those two runs have become one.
  const std::int64_t changes =
      std::ssize(runs_) - (runs_.front().owner == runs_.back().owner ? 1 : 0);
  for (std::int64_t length = 2; 2 * length <= changes; ++length) {
    const std::int64_t repeats = changes / length;
    if (changes % length != 0 || size() % repeats != 0) continue;
    Partition period;
    for (const Run& run : runs_) {
      period.append(std::min(run.end, size() / repeats) - period.size(), run.owner);
    }
    Partition repeated;
    for (std::int64_t i = 0; i < repeats; ++i) repeated.append(period);
    if (repeated == *this) return period;
  }
  return *this;
}

Partition::Run Partition::run_at(std::int64_t index) const {
  const Run& run = *std::ranges::upper_bound(runs_, index % size(), {}, &Run::end);
  return {(index / size() * size()) + run.end, run.owner};
}

std::int64_t Partition::count_before(int owner, std::int64_t index) const {
  std::int64_t count = index / size() * count_of(owner);
  std::int64_t start = 0;
  for (const Run& run : runs_) {
    if (run.owner == owner) count += std::clamp(index % size(), start, run.end) - start;
    start = run.end;
  }
  return count;
}

std::int64_t Partition::index_of(int owner, std::int64_t count) const {
  const std::int64_t in_period = std::max<std::int64_t>(count_of(owner), 1);
  std::int64_t left = count % in_period;
  for (const Range& range : ranges_of(owner)) {
    if (left < range.count) return (count / in_period * size()) + range.first + left;
    left -= range.count;
  }
  fail("rank {} of a group was asked for an element of a tensor of which it has none", owner);
}

template <typename Visit>
void Partition::for_each_block(int owner, std::int64_t first, const at::Tensor& whole,
                               const at::Tensor& part, const Visit& visit) const {
  const std::int64_t end = first + whole.numel();
  const std::int64_t skipped = count_before(owner, first);
  // The rest of a period, then whole periods, then the start of one.
  for (std::int64_t start = first; start < end;) {
    const std::int64_t lead = start % size();
    const Range in_period{lead, std::min(size() - lead, end - start)};
    const std::int64_t rows = in_period.count == size() ? (end - start) / size() : 1;
    for (const Range& range : ranges_of(owner)) {
      const Range columns = range.overlap(in_period);
      if (columns.count == 0) continue;
      const std::int64_t index = start - lead + columns.first;
      visit(whole.as_strided({rows, columns.count}, {size(), 1},
                             whole.storage_offset() + index - first),
            part.as_strided({rows, columns.count}, {count_of(owner), 1},
                            part.storage_offset() + count_before(owner, index) - skipped));
    }
    start += rows * in_period.count;
  }
}

void Partition::pack(int owner, std::int64_t first, const at::Tensor& whole,
                     const at::Tensor& part) const {
  for_each_block(owner, first, whole, part,
                 [](const at::Tensor& spread, const at::Tensor& dense) { dense.copy_(spread); });
}

void Partition::unpack(int owner, std::int64_t first, const at::Tensor& whole,
                       const at::Tensor& part) const {
  for_each_block(owner, first, whole, part,
                 [](const at::Tensor& spread, const at::Tensor& dense) { spread.copy_(dense); });
}

}  // namespace muster::core
