#pragma once

#include <cstddef>
#include <cstdint>
#include <set>
#include <vector>

#include "base/heap.h"

namespace muster::core {

/// Blocks in one range of addresses. Freed neighbours join, so the pages of many small tensors can
/// serve a large one. Memory comes from the system in huge pages, and those that no block uses are
/// *idle*. It is for one thread at a time.
class PageArena {
 public:
  PageArena();
  PageArena(const PageArena&) = delete;
  PageArena& operator=(const PageArena&) = delete;
  ~PageArena();

  /// Any thread may ask.
  bool contains(const void* address) const {
    return reinterpret_cast<std::uintptr_t>(address) - reinterpret_cast<std::uintptr_t>(start_) <
           size_;
  }
  /// Null if there is no room, or the system refuses.
  void* take(std::size_t bytes);
  void give_back(void* block, std::size_t bytes);
  /// Returns the rest to the system.
  void keep_idle(std::size_t bytes);

  std::size_t busy_bytes() const { return busy_pages_ * kHugePage; }
  std::size_t idle_bytes() const { return idle_.size() * kHugePage; }

 private:
  static constexpr std::size_t kHugePage = std::size_t{2} << 20;

  std::size_t size_;
  void* reserved_;
  std::byte* start_ = nullptr;
  Heap heap_;
  /// By huge page: the blocks that lie on it.
  std::vector<std::uint16_t> users_;
  std::size_t busy_pages_ = 0;
  std::set<std::size_t> idle_;
};

}  // namespace muster::core
