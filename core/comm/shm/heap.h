#pragma once

#include <algorithm>
#include <cstddef>
#include <map>
#include <mutex>
#include <optional>

namespace muster::core::shm {

/// Hands out parts of a range of offsets. It always takes the lowest that fits, so the same pages
/// serve again and again, and no more are ever touched than the busiest moment needed.
class Heap {
 public:
  Heap(std::size_t begin, std::size_t end) : free_{{begin, end - begin}} {}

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

 private:
  static std::size_t aligned(std::size_t bytes) {
    constexpr std::size_t kCacheLine = 64;
    return bytes == 0 ? kCacheLine : (bytes + kCacheLine - 1) / kCacheLine * kCacheLine;
  }

  std::mutex mutex_;
  /// Offset to size.
  std::map<std::size_t, std::size_t> free_;
};

}  // namespace muster::core::shm
