#include "base/memory.h"

#include <sys/resource.h>
#include <unistd.h>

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

std::uint64_t private_memory() { return labelled_number("/proc/self/status", "RssAnon:") << 10; }

std::size_t page_bytes() {
  static const auto bytes = static_cast<std::size_t>(::sysconf(_SC_PAGESIZE));
  return bytes;
}

std::size_t whole_pages(std::size_t bytes) {
  return (bytes + page_bytes() - 1) / page_bytes() * page_bytes();
}

}  // namespace muster
