#pragma once

#include <algorithm>
#include <cstddef>
#include <map>
#include <mutex>
#include <optional>

namespace muster {

/// Hands out parts of a range of offsets. It always takes the lowest that fits, so the same pages
/// serve again and again, and no more are ever touched than the busiest moment needed.
class Heap {
 public:
  static constexpr std::size_t kCacheLine = 64;

  /// Each part takes a whole number of `granule`s.
  Heap(std::size_t begin, std::size_t end, std::size_t granule = kCacheLine)
      : end_(end), granule_(granule), free_{{begin, end - begin}} {}

  std::optional<std::size_t> take(std::size_t bytes) {
    bytes = aligned(bytes);
    const std::scoped_lock lock(mutex_);
    const auto room =
        std::ranges::find_if(free_, [&](const auto& entry) { return entry.second >= bytes; });
    if (room == free_.end()) return std::nullopt;
    const auto [offset, size] = *room;
    free_.erase(room);
    if (size > bytes) free_.emplace(offset + bytes, size - bytes);
    return offset;
  }

  void give_back(std::size_t offset, std::size_t bytes) {
    bytes = aligned(bytes);
    const std::scoped_lock lock(mutex_);
    if (const auto after = free_.extract(offset + bytes)) bytes += after.mapped();
    if (const auto next = free_.lower_bound(offset); next != free_.begin()) {
      if (auto& [start, size] = *std::prev(next); start + size == offset) {
        size += bytes;
        return;
      }
    }
    free_.emplace(offset, bytes);
  }

  /// From here on, all is free.
  std::size_t top() {
    const std::scoped_lock lock(mutex_);
    if (free_.empty()) return end_;
    const auto [start, size] = *free_.rbegin();
    return start + size == end_ ? start : end_;
  }

 private:
  std::size_t aligned(std::size_t bytes) const {
    return bytes == 0 ? granule_ : (bytes + granule_ - 1) / granule_ * granule_;
  }

  std::size_t end_;
  std::size_t granule_;
  std::mutex mutex_;
  /// Offset to size.
  std::map<std::size_t, std::size_t> free_;
};

}  // namespace muster
