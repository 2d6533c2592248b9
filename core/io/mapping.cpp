#include "core/io/mapping.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <mutex>

#include "base/memory.h"

namespace muster::core {

struct Mapping::Slot {
  std::atomic<bool> is_taken;
  std::atomic<std::byte*> start;
  std::atomic<std::size_t> bytes;
  std::atomic<bool> has_failed;
};

namespace {

std::array<Mapping::Slot, 4096> mapping_slots;
struct sigaction earlier_bus_action;

void on_bus_error(int signal, siginfo_t* info, void* context) {
  const auto address = reinterpret_cast<std::uintptr_t>(info->si_addr);
  const bool is_fault = info->si_code > 0;
  for (Mapping::Slot& slot : mapping_slots) {
    std::byte* start = slot.start;
    if (!is_fault || start == nullptr ||
        address - reinterpret_cast<std::uintptr_t>(start) >= slot.bytes) {
      continue;
    }
    slot.has_failed = true;
    if (::mmap(start, slot.bytes, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) !=
        MAP_FAILED) {
      return;
    }
  }
  if (earlier_bus_action.sa_handler == SIG_DFL || earlier_bus_action.sa_handler == SIG_IGN) {
    ::sigaction(signal, &earlier_bus_action, nullptr);
    ::raise(signal);
  } else if ((earlier_bus_action.sa_flags & SA_SIGINFO) != 0) {
    earlier_bus_action.sa_sigaction(signal, info, context);
  } else {
    earlier_bus_action.sa_handler(signal);
  }
}

void catch_bus_errors() {
  struct sigaction action{};
  action.sa_sigaction = &on_bus_error;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  ::sigaction(SIGBUS, &action, &earlier_bus_action);
}

void* map_pages(const InputFile& file, std::uint64_t offset, std::size_t bytes) {
  void* start =
      ::mmap(nullptr, bytes, PROT_READ, MAP_SHARED, file.descriptor(), static_cast<off_t>(offset));
  if (start == MAP_FAILED) return nullptr;
  // What is read from the disk then lands in huge pages, which are far cheaper to map again.
  ::madvise(start, bytes, MADV_HUGEPAGE);
  return start;
}

}  // namespace

std::unique_ptr<Mapping> Mapping::make(const InputFile& file, std::uint64_t offset,
                                       std::size_t bytes) {
  static std::once_flag once;
  std::call_once(once, catch_bus_errors);
  const std::size_t before = offset % page_bytes();
  auto* start = static_cast<std::byte*>(map_pages(file, offset - before, before + bytes));
  if (start == nullptr) return nullptr;
  for (Slot& slot : mapping_slots) {
    if (slot.is_taken.exchange(true)) continue;
    slot.has_failed = false;
    slot.bytes = before + bytes;
    slot.start = start;
    return std::unique_ptr<Mapping>(new Mapping(slot, start + before));
  }
  ::munmap(start, before + bytes);
  return nullptr;
}

Mapping::~Mapping() {
  ::munmap(slot_.start.exchange(nullptr), slot_.bytes);
  slot_.is_taken = false;
}

bool Mapping::is_intact() const { return !slot_.has_failed; }

bool is_cached(const InputFile& file, std::uint64_t offset, std::size_t bytes) {
  // The ends are no guide, because they come in with their neighbours.
  return std::ranges::all_of(std::array{bytes / 2, bytes / 8 * 7}, [&](std::size_t within) {
    char sample = 0;
    const iovec target{&sample, 1};
    return ::preadv2(file.descriptor(), &target, 1, static_cast<off_t>(offset + within),
                     RWF_NOWAIT) == 1;
  });
}

void read_ahead(const InputFile& file, std::uint64_t offset, std::size_t bytes) {
  constexpr std::uint64_t kWindow = std::uint64_t{2} << 20;
#ifdef MADV_POPULATE_READ
  for (std::uint64_t at = offset / kWindow * kWindow; at < offset + bytes; at += kWindow) {
    void* window = map_pages(file, at, kWindow);
    if (window == nullptr) break;
    const bool is_read = ::madvise(window, kWindow, MADV_POPULATE_READ) == 0;
    ::munmap(window, kWindow);
    if (!is_read) break;
    if (at + kWindow >= offset + bytes) return;
  }
#endif
  // The system reads only so much for one hint.
  constexpr std::uint64_t kHint = kWindow / 16;
  for (std::uint64_t at = offset; at < offset + bytes; at += kHint) {
    ::posix_fadvise(file.descriptor(), static_cast<off_t>(at), kHint, POSIX_FADV_WILLNEED);
  }
}

}  // namespace muster::core
