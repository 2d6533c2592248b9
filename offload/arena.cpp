#include "offload/arena.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "base/fail.h"
#include "base/memory.h"

namespace muster::offload {
namespace {

std::shared_ptr<std::byte> fresh_pages(std::size_t bytes) {
  std::byte* pages = map_pages(bytes);
  if (pages == nullptr) {
    fail("there is no memory for {} bytes of offloaded weights ({}); offload more of the model",
         bytes, errno_text());
  }
  return {pages, [bytes](std::byte* start) { ::munmap(start, bytes); }};
}

}  // namespace

Arena::Arena(std::size_t capacity)
    : capacity_(whole_pages(capacity)), heap_(0, capacity_, page_bytes()) {}

std::shared_ptr<void> Arena::allocate(std::size_t bytes) {
  const std::optional<std::size_t> start = heap_.take(bytes);
  if (!start) {
    shrink_to(0);
    return fresh_pages(bytes);
  }
  // First, so that the room is given back if there are no pages.
  std::shared_ptr<void> room(
      nullptr, [this, start, bytes](void* /*block*/) { heap_.give_back(*start, bytes); });
  if (!pages_) pages_ = fresh_pages(capacity_);
  touched_ = std::max(touched_, heap_.top());
  return {std::move(room), pages_.get() + *start};
}

void Arena::shrink_to(std::size_t bytes) {
  const std::size_t kept = std::max(whole_pages(bytes), heap_.top());
  if (kept >= touched_) return;
  if (kept == 0) {
    pages_.reset();
  } else {
    ::madvise(pages_.get() + kept, touched_ - kept, MADV_DONTNEED);
  }
  touched_ = kept;
}

}  // namespace muster::offload
