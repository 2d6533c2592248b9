#include "offload/arena.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "base/fail.h"
#include "base/memory.h"

namespace muster::offload {
namespace {

std::shared_ptr<std::byte> fresh_pages(std::size_t bytes) {
  void* pages = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) {
    fail("there is no memory for {} bytes of offloaded weights ({}); offload more of the model",
         bytes, errno_text());
  }
  ::madvise(pages, bytes, MADV_HUGEPAGE);
  return {static_cast<std::byte*>(pages), [bytes](std::byte* start) { ::munmap(start, bytes); }};
}

}  // namespace

std::shared_ptr<void> Arena::allocate(std::size_t bytes) {
  std::size_t start = 0;
  for (const auto& [block_start, block_end] : blocks_) {
    if (start + bytes <= block_start) break;
    start = block_end;
  }
  if (start + bytes > capacity_) {
    shrink_to(0);
    return fresh_pages(bytes);
  }
  if (!pages_) pages_ = fresh_pages(capacity_);
  const std::size_t end = blocks_[start] = whole_pages(start + bytes);
  touched_ = std::max(touched_, end);
  return {pages_.get() + start, [this, start](void* /*block*/) { blocks_.erase(start); }};
}

void Arena::shrink_to(std::size_t bytes) {
  const std::size_t kept =
      std::max(whole_pages(bytes), blocks_.empty() ? 0 : blocks_.rbegin()->second);
  if (kept >= touched_) return;
  if (kept == 0) {
    pages_.reset();
  } else {
    ::madvise(pages_.get() + kept, touched_ - kept, MADV_DONTNEED);
  }
  touched_ = kept;
}

}  // namespace muster::offload
