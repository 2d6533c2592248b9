#include "base/memory.h"

#include <sys/resource.h>
#include <unistd.h>

#include <sys/mman.h>
#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <limits>
#include <string>
#include <string_view>
#include <utility>

#include "base/cgroup.h"

namespace muster {
namespace {

/// The number after the label that starts a line. 0 if there is none.
std::uint64_t labelled_number(const std::filesystem::path& file, std::string_view label) {
  std::ifstream stream(file);
  for (std::string line; std::getline(stream, line);) {
    if (line.starts_with(label)) return std::strtoull(line.c_str() + label.size(), nullptr, 10);
  }
  return 0;
}

}  // namespace

std::uint64_t total_memory(const std::filesystem::path& root) {
  std::uint64_t bytes = labelled_number(root / "proc/meminfo", "MemTotal:") << 10;
  for (const cgroup::MemoryLimit& limit : cgroup::memory_limits(root)) {
    bytes = std::min(bytes, limit.bytes);
  }
  return bytes;
}

std::uint64_t available_memory(const std::filesystem::path& root) {
  std::uint64_t bytes = labelled_number(root / "proc/meminfo", "MemAvailable:") << 10;
  for (const cgroup::MemoryLimit& limit : cgroup::memory_limits(root)) {
    bytes = std::min(bytes, limit.bytes - std::min(limit.bytes, limit.used_bytes));
  }
  return bytes;
}

std::uint64_t allocatable_memory() {
  std::uint64_t bytes = std::numeric_limits<std::uint64_t>::max();
  for (const auto& [resource, label] :
       {std::pair(RLIMIT_DATA, "VmData:"), std::pair(RLIMIT_AS, "VmSize:")}) {
    rlimit limits{};
    if (::getrlimit(resource, &limits) != 0 || limits.rlim_cur == RLIM_INFINITY) continue;
    const std::uint64_t limit = limits.rlim_cur;
    const std::uint64_t used = labelled_number("/proc/self/status", label) << 10;
    bytes = std::min(bytes, limit - std::min(limit, used));
  }
  return bytes;
}

std::size_t page_bytes() {
  static const auto bytes = static_cast<std::size_t>(::sysconf(_SC_PAGESIZE));
  return bytes;
}

std::size_t whole_pages(std::size_t bytes) {
  return (bytes + page_bytes() - 1) / page_bytes() * page_bytes();
}

std::byte* map_pages(std::size_t bytes) {
  constexpr std::size_t kHugePage = std::size_t{2} << 20;
  const std::size_t size = whole_pages(bytes);
  const std::size_t slack = size >= kHugePage ? kHugePage : 0;
  void* mapped =
      ::mmap(nullptr, size + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  if (slack == 0) return static_cast<std::byte*>(mapped);
  const std::size_t before = -reinterpret_cast<std::uintptr_t>(mapped) % kHugePage;
  std::byte* block = static_cast<std::byte*>(mapped) + before;
  if (before != 0) ::munmap(mapped, before);
  ::munmap(block + size, slack - before);
  ::madvise(block, size, MADV_HUGEPAGE);
  return block;
}

}  // namespace muster
