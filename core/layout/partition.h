#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "core/range.h"

namespace muster::core {

/// Gives each index from 0 to `size()` an owner, which is a rank of a group. Past its size, the
/// pattern repeats: the owners of a matrix's columns are those of all its elements.
class Partition {
 public:
  /// Consecutive indices of one owner.
  struct Run {
    std::int64_t end = 0;
    int owner = 0;

    bool operator==(const Run&) const = default;
  };

  /// A run for each owner in turn. What is left over goes to those from `first_with_extra` on.
  static Partition even(std::int64_t size, int owners, int first_with_extra = 0);

  /// Two chunks for each owner, one from the front and one from the back, so that under a causal
  /// mask all have the same work.
  static Partition zigzag(std::int64_t size, int owners);
  /// The ends and owners of its runs, in turn, and back.
  std::vector<std::int64_t> numbers() const;
  static Partition of_numbers(const std::vector<std::int64_t>& numbers);

  void append(std::int64_t count, int owner);
  void append(const Partition& other);

  const std::vector<Run>& runs() const { return runs_; }
  bool empty() const { return runs_.empty(); }
  std::int64_t size() const { return empty() ? 0 : runs_.back().end; }
  std::int64_t count_of(int owner) const;
  std::vector<Range> ranges_of(int owner) const;
  /// Each index becomes `factor` of them.
  Partition scaled(std::int64_t factor) const;
  /// The shortest that repeats to the same.
  Partition shortest_period() const;

  // These take the pattern as repeated without end.

  Run run_at(std::int64_t index) const;
  /// How many of the indices below this one are the owner's.
  std::int64_t count_before(int owner, std::int64_t index) const;
  /// The owner's index that has `count` of its own below it.
  std::int64_t index_of(int owner, std::int64_t count) const;
  /// `whole` has the elements from `first` on, and `part` takes the owner's of those, end to end.
  /// Both are flat and contiguous.
  void pack(int owner, std::int64_t first, const at::Tensor& whole, const at::Tensor& part) const;
  /// The reverse.
  void unpack(int owner, std::int64_t first, const at::Tensor& whole, const at::Tensor& part) const;

  bool operator==(const Partition&) const = default;

 private:
  /// Calls `visit` with pairs of views that have the same elements, of `whole` and of `part`.
  template <typename Visit>
  void for_each_block(int owner, std::int64_t first, const at::Tensor& whole,
                      const at::Tensor& part, const Visit& visit) const;

  /// Neighbours have different owners.
  std::vector<Run> runs_;
};

}  // namespace muster::core
