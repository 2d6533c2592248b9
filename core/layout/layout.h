#pragma once

#include <functional>

#include "core/layout/partition.h"

namespace muster::core {

/// Where a tensor lies in a flat buffer that some ranks divide equally, as FSDP's are. A small
/// tensor may lie on one of them alone, and be empty on the others.
struct FlatPlace {
  std::int64_t first = 0;
  std::int64_t per_rank = 0;

  /// Which of a tensor's `count` elements the rank at that position has.
  Range range_at(int position, std::int64_t count) const {
    const auto start_of = [&](std::int64_t index) {
      return std::clamp<std::int64_t>((index * per_rank) - first, 0, count);
    };
    return {start_of(position), start_of(position + 1) - start_of(position)};
  }
};

/// Which of a tensor's elements each rank holds. Tensor parallelism cuts the tensor into slices,
/// and FSDP cuts each slice, or the whole, into flat runs. Each result is a *part*, whose elements
/// keep their row-major order. Parts are numbered with the slice changing fastest. In a pipeline,
/// only some stages have them.
struct Layout {
  /// Fills a flat tensor with the whole tensor's elements from a position on.
  using Source = std::function<void(std::int64_t, const at::Tensor&)>;

  /// That of a rank of another stage. It has no elements.
  static constexpr int kNoPart = -1;

  /// The elements of the whole tensor.
  std::int64_t count = 0;
  /// The slice of each. Empty if the tensor is not sliced.
  Partition slices{};
  int slice_count = 1;
  /// For each slice. Empty if they are not cut further.
  std::vector<FlatPlace> runs{};
  int run_count = 1;
  /// How far apart the ranks of consecutive parts lie in the job.
  int stride = 1;
  /// The pipeline ranks that hold it, in order. Empty: all do.
  std::vector<int> stages{};
  /// How many neighbouring ranks of the job each of those stands for.
  int stage_size = 0;

  bool is_sliced() const { return !slices.empty(); }
  /// The ranks that hold one copy between them.
  int parts() const { return slice_count * run_count; }

  // Ranks count in the job.
  int part_of(int rank) const { return holder_of(rank) < 0 ? kNoPart : rank / stride % parts(); }
  /// Which copy the rank has a part of. Negative if none.
  int replica_of(int rank) const;
  int replicas(int ranks) const {
    return (stages.empty() ? ranks : static_cast<int>(stages.size()) * stage_size) / parts();
  }
  /// In the first copy.
  int rank_of(int part) const {
    return (stages.empty() ? 0 : stages.front() * stage_size) + (part * stride);
  }

  std::int64_t count_of(int part) const { return run_of(part).count; }
  /// The shortest range of the whole that has all of the part. Unless the tensor is sliced, it has
  /// nothing else.
  Range span_of(int part) const;
  /// Where the part has those of its elements that lie in `range` of the whole.
  Range within(int part, Range range) const;

  /// Fills `out` with the part's elements from `first` on. It takes a few MiB beside that.
  void read(int part, std::int64_t first, const at::Tensor& out, const Source& source) const;
  /// `whole` has the elements from `first` on, and takes `values`, which are the part's `within`
  /// it.
  void write(int part, const at::Tensor& values, std::int64_t first, const at::Tensor& whole) const;

 private:
  /// Its number among the ranks that have a part, or else -1.
  int holder_of(int rank) const;
  /// Of its slice's elements.
  Range run_of(int part) const;
  /// The range of the whole that has a range of a slice's elements.
  Range span_in_slice(int slice, Range range) const;
};

}  // namespace muster::core
