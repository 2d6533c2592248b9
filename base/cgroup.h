#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <vector>

// The limits of this process's cgroups and of those above them, under versions 1 and 2. `root` is
// where `proc` and `sys` are looked for.
namespace muster::cgroup {

struct MemoryLimit {
  std::uint64_t bytes = 0;
  /// By all processes in the group, without cached files.
  std::uint64_t used_bytes = 0;
};

/// All of them apply.
std::vector<MemoryLimit> memory_limits(const std::filesystem::path& root = "/");

/// How many cores' time the tightest quota allows. Empty if there is none.
std::optional<double> cpu_quota(const std::filesystem::path& root = "/");

}  // namespace muster::cgroup
