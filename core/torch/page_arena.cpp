#include "core/torch/page_arena.h"

#include <sys/mman.h>
#include <sys/resource.h>

#include "base/memory.h"

namespace muster::core {
namespace {

/// Gaps between blocks take addresses too. Under `ulimit -v`, most stay for the program.
std::size_t addresses_to_reserve() {
  const std::size_t wanted = 2 * total_memory();
  rlimit limit{};
  return ::getrlimit(RLIMIT_AS, &limit) == 0 ? std::min<std::size_t>(wanted, limit.rlim_cur / 8)
                                             : wanted;
}

/// They count against no limit on memory until they are made writable.
void* reserve_addresses(void* place, std::size_t bytes) {
  return ::mmap(place, bytes, PROT_NONE,
                MAP_PRIVATE | MAP_ANONYMOUS | (place != nullptr ? MAP_FIXED : 0), -1, 0);
}

}  // namespace

PageArena::PageArena()
    : size_(addresses_to_reserve() / kHugePage * kHugePage),
      reserved_(reserve_addresses(nullptr, size_ + kHugePage)),
      heap_(0, reserved_ != MAP_FAILED ? size_ : 0, page_bytes()) {
  if (reserved_ == MAP_FAILED) {
    size_ = 0;
    return;
  }
  start_ = static_cast<std::byte*>(reserved_) +
           (-reinterpret_cast<std::uintptr_t>(reserved_) % kHugePage);
}

PageArena::~PageArena() {
  if (reserved_ != MAP_FAILED) ::munmap(reserved_, size_ + kHugePage);
}

void* PageArena::take(std::size_t bytes) {
  const std::optional<std::size_t> offset = bytes <= size_ ? heap_.take(bytes) : std::nullopt;
  if (!offset) return nullptr;
  const std::size_t first = *offset / kHugePage;
  const std::size_t end = ((*offset + bytes - 1) / kHugePage) + 1;
  users_.resize(std::max(users_.size(), end));
  bool has_fresh = false;
  for (std::size_t page = first; page < end; ++page) {
    has_fresh |= users_[page] == 0 && !idle_.contains(page);
  }
  if (has_fresh) {
    std::byte* const pages = start_ + (first * kHugePage);
    if (::mprotect(pages, (end - first) * kHugePage, PROT_READ | PROT_WRITE) != 0) {
      heap_.give_back(*offset, bytes);
      return nullptr;
    }
    ::madvise(pages, (end - first) * kHugePage, MADV_HUGEPAGE);
  }
  for (std::size_t page = first; page < end; ++page) {
    if (users_[page]++ > 0) continue;
    ++busy_pages_;
    idle_.erase(page);
  }
  return start_ + *offset;
}

void PageArena::give_back(void* block, std::size_t bytes) {
  const auto offset = static_cast<std::size_t>(static_cast<std::byte*>(block) - start_);
  heap_.give_back(offset, bytes);
  for (std::size_t page = offset / kHugePage; page <= (offset + bytes - 1) / kHugePage; ++page) {
    if (--users_[page] > 0) continue;
    --busy_pages_;
    idle_.insert(page);
  }
}

// The lowest room that fits is always taken, so the highest pages are needed least.
void PageArena::keep_idle(std::size_t bytes) {
  while (idle_bytes() > bytes) {
    const std::size_t end = *idle_.rbegin() + 1;
    std::size_t first = end;
    while (idle_bytes() > bytes && idle_.erase(first - 1) > 0) --first;
    reserve_addresses(start_ + (first * kHugePage), (end - first) * kHugePage);
  }
}

}  // namespace muster::core
