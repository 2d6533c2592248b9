#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <cstdint>
#include <limits>

namespace muster::core {

/// A run of a tensor's elements, in row-major order.
struct Range {
  std::int64_t first = 0;
  std::int64_t count = 0;
};

/// This rank's part of a tensor that lies in a flat buffer which neighbouring ranks divide
/// equally. A small tensor may lie on one of them alone, and be empty on the others.
struct Shard {
  /// The tensor's place in that buffer.
  Range place;
  std::int64_t elements_per_rank = 0;
  /// The elements of `range_on` this rank. Optimizers step it in place of the tensor.
  at::Tensor local;
  /// How many ranks divide it. Each further run of that many has a replica.
  int parts = std::numeric_limits<int>::max();

  /// Which of the tensor's own elements a rank holds.
  Range range_on(int rank) const {
    const auto start_of = [&](std::int64_t r) {
      return std::clamp<std::int64_t>((r * elements_per_rank) - place.first, 0, place.count);
    };
    const int part = rank % parts;
    return {start_of(part), start_of(part + 1) - start_of(part)};
  }
};

}  // namespace muster::core
