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
  /// Null if there is no room, or the system refuses. Where fresh pages would take the arena past
  /// `max_held` bytes, idle ones are moved under the block instead.
  void* take(std::size_t bytes, std::size_t max_held);
  void give_back(void* block, std::size_t bytes);
  /// Returns the rest to the system.
  void keep_idle(std::size_t bytes);

  std::size_t busy_bytes() const { return busy_pages_ * kHugePage; }
  std::size_t idle_bytes() const { return idle_.size() * kHugePage; }

 private:
  static constexpr std::size_t kHugePage = std::size_t{2} << 20;

  std::byte* address_of(std::size_t page) const { return start_ + (page * kHugePage); }
  bool is_fresh(std::size_t page) const { return users_[page] == 0 && !idle_.contains(page); }
  /// Gives that page the memory of the highest idle one. False if it cannot.
  bool move_idle_page_to(std::size_t page);

  std::size_t size_;
  void* reserved_;
  std::byte* start_ = nullptr;
  Heap heap_;
  /// By huge page: the blocks that lie on it.
  std::vector<std::uint16_t> users_;
  std::size_t busy_pages_ = 0;
  std::set<std::size_t> idle_;
  /// The pages whose memory came from another. Each is a mapping of its own to the system.
  std::set<std::size_t> moved_;
};

}  // namespace muster::core
