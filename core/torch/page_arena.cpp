#include "core/torch/page_arena.h"

#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/memory.h"

namespace muster::core {
namespace {

/// A process may have 65,530 mappings by default.
constexpr std::size_t kMaxMovedPages = 4096;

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

/// `from` stays mapped, or another thread's mapping could land there. It takes Linux 5.7.
bool move_pages(void* from, void* to, std::size_t bytes) {
  constexpr std::int64_t kDontUnmap = 4;  // `MREMAP_DONTUNMAP`, which older headers lack.
  // UCX before 1.14 hooks `mremap`, and loses its last argument.
  return ::syscall(SYS_mremap, from, bytes, bytes, MREMAP_MAYMOVE | MREMAP_FIXED | kDontUnmap,
                   to) != -1;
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

void* PageArena::take(std::size_t bytes, std::size_t max_held) {
  const std::optional<std::size_t> offset = bytes <= size_ ? heap_.take(bytes) : std::nullopt;
  if (!offset) return nullptr;
  const std::size_t first = *offset / kHugePage;
  const std::size_t end = ((*offset + bytes - 1) / kHugePage) + 1;
  users_.resize(std::max(users_.size(), end));
  std::vector<std::size_t> fresh;
  for (std::size_t page = first; page < end; ++page) {
    if (is_fresh(page)) fresh.push_back(page);
  }
  if (!fresh.empty()) {
    if (::mprotect(address_of(first), (end - first) * kHugePage, PROT_READ | PROT_WRITE) != 0) {
      heap_.give_back(*offset, bytes);
      return nullptr;
    }
    ::madvise(address_of(first), (end - first) * kHugePage, MADV_HUGEPAGE);
  }
  for (std::size_t page = first; page < end; ++page) {
    if (users_[page]++ > 0) continue;
    ++busy_pages_;
    idle_.erase(page);
  }
  // The pages that are replaced count against the limits already, so a move passes none.
  for (const std::size_t page : fresh) {
    if (busy_bytes() + idle_bytes() <= max_held || !move_idle_page_to(page)) break;
  }
  // A move that fails may have unmapped its target.
  if (!fresh.empty() && ::msync(address_of(first), (end - first) * kHugePage, MS_ASYNC) != 0) {
    give_back(start_ + *offset, bytes);
    keep_idle(0);
    return nullptr;
  }
  return start_ + *offset;
}

bool PageArena::move_idle_page_to(std::size_t page) {
  if (idle_.empty() || moved_.size() >= kMaxMovedPages ||
      !move_pages(address_of(*idle_.rbegin()), address_of(page), kHugePage)) {
    return false;
  }
  moved_.insert(page);
  keep_idle(idle_bytes() - kHugePage);
  return true;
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
    reserve_addresses(address_of(first), (end - first) * kHugePage);
    moved_.erase(moved_.lower_bound(first), moved_.lower_bound(end));
  }
}

}  // namespace muster::core
