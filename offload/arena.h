#pragma once

#include <cstddef>
#include <memory>

#include "base/heap.h"

namespace muster::offload {

/// Host memory for fetched weights. They take turns on the same pages whatever their sizes, because
/// fresh pages are slow, and blocks that an allocator keeps would exceed the budget. It is for one
/// thread at a time, and must outlive its blocks.
class Arena {
 public:
  explicit Arena(std::size_t capacity);

  /// A block that does not fit gets pages of its own.
  std::shared_ptr<void> allocate(std::size_t bytes);
  /// Gives back free pages, until no more than `bytes` are touched if that is possible.
  void shrink_to(std::size_t bytes);
  bool has_pages() const { return touched_ > 0; }

 private:
  std::size_t capacity_;
  std::shared_ptr<std::byte> pages_;
  Heap heap_;
  std::size_t touched_ = 0;
};

}  // namespace muster::offload
