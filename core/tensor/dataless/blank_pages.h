#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <memory>

#include "base/fail.h"
#include "base/text.h"

namespace muster::core {

/// Pages that take no memory unless code writes to them past the operators.
class BlankPages {
 public:
  std::shared_ptr<void> at_least(std::size_t bytes) {
    if (pages_ && bytes <= size_) return pages_;
    const std::size_t size = std::bit_ceil(std::max<std::size_t>(bytes, 1 << 20));
    void* const start = ::mmap(nullptr, size, PROT_READ | PROT_WRITE,
                               MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) {
      fail("cannot trace a tensor of {}: {}; see `ulimit -v`", size_text(bytes), errno_text());
    }
    size_ = size;
    return pages_ = {start, [size](void* pages) { ::munmap(pages, size); }};
  }

 private:
  std::shared_ptr<void> pages_;
  std::size_t size_ = 0;
};

}  // namespace muster::core
