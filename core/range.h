#pragma once

#include <algorithm>
#include <cstdint>

namespace muster::core {

/// A run of indices, or of a tensor's elements in row-major order.
struct Range {
  std::int64_t first = 0;
  std::int64_t count = 0;

  std::int64_t end() const { return first + count; }
  Range overlap(Range other) const {
    const std::int64_t start = std::max(first, other.first);
    return {start, std::max<std::int64_t>(std::min(end(), other.end()) - start, 0)};
  }
  bool operator==(const Range&) const = default;
};

}  // namespace muster::core
