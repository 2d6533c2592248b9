#include "base/cgroup.h"

#include <algorithm>
#include <fstream>
#include <map>
#include <string>
#include <string_view>

#include "base/text.h"

namespace muster::cgroup {
namespace {

namespace fs = std::filesystem;

/// Version 1 has a hierarchy for each controller. Version 2 has one for all, with no name.
constexpr std::string_view kUnified;

bool is_hierarchy(std::string_view controllers, std::string_view controller) {
  return controller == kUnified ? controllers.empty()
                                : std::ranges::count(split(controllers, ','), controller) > 0;
}

/// From lines such as `4:cpu,cpuacct:/slurm/job_7`.
std::optional<fs::path> own_group(const fs::path& root, std::string_view controller) {
  std::ifstream membership(root / "proc/self/cgroup");
  for (std::string id, controllers, group; std::getline(membership, id, ':') &&
                                           std::getline(membership, controllers, ':') &&
                                           std::getline(membership, group);) {
    if (is_hierarchy(controllers, controller)) return group;
  }
  return std::nullopt;
}

struct Mount {
  /// A container is often shown only its own part of the hierarchy.
  fs::path top_group;
  fs::path folder;
};

/// From lines such as `40 36 0:36 /docker/ab /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory`.
/// The usual place comes last.
std::vector<Mount> mounts_of(const fs::path& root, std::string_view controller) {
  std::vector<Mount> mounts;
  std::ifstream table(root / "proc/self/mountinfo");
  for (std::string line; std::getline(table, line);) {
    const std::vector<std::string> fields = split(line, ' ');
    const auto dash = std::ranges::find(fields, "-");
    if (dash - fields.begin() < 5 || fields.end() - dash < 3) continue;
    if (controller == kUnified ? dash[1] == "cgroup2"
                               : dash[1] == "cgroup" && is_hierarchy(fields.back(), controller)) {
      mounts.push_back({fields[3], fields[4]});
    }
  }
  mounts.push_back({"/", fs::path("/sys/fs/cgroup") / controller});
  return mounts;
}

/// Of this process's group, and of those above it that can be seen.
std::vector<fs::path> group_folders(const fs::path& root, std::string_view controller) {
  const std::optional<fs::path> own = own_group(root, controller);
  if (!own) return {};
  for (const Mount& mount : mounts_of(root, controller)) {
    const fs::path below = own->lexically_relative(mount.top_group);
    if (below.empty() || *below.begin() == "..") continue;
    std::vector<fs::path> folders = {root / mount.folder.relative_path()};
    for (const fs::path& name : below) {
      if (name != ".") folders.push_back(folders.back() / name);
    }
    return folders;
  }
  return {};
}

std::map<std::string, std::uint64_t> memory_statistics(const fs::path& group) {
  std::map<std::string, std::uint64_t> statistics;
  std::ifstream file(group / "memory.stat");
  std::string name;
  for (std::uint64_t value = 0; file >> name >> value;) statistics[name] = value;
  return statistics;
}

}  // namespace

std::vector<MemoryLimit> memory_limits(const fs::path& root) {
  std::vector<MemoryLimit> limits;
  std::uint64_t bytes = 0;
  for (const fs::path& group : group_folders(root, kUnified)) {
    if (!(std::ifstream(group / "memory.max") >> bytes)) continue;
    auto statistics = memory_statistics(group);
    limits.push_back({bytes, statistics["anon"] + statistics["shmem"]});
  }
  for (const fs::path& group : group_folders(root, "memory")) {
    if (!(std::ifstream(group / "memory.limit_in_bytes") >> bytes)) continue;
    auto statistics = memory_statistics(group);
    // This one covers the groups above that cannot be seen.
    const std::uint64_t inherited = statistics["hierarchical_memory_limit"];
    limits.push_back({inherited > 0 ? std::min(bytes, inherited) : bytes,
                      statistics["total_rss"] + statistics["total_shmem"]});
  }
  return limits;
}

std::optional<double> cpu_quota(const fs::path& root) {
  std::optional<double> cores;
  // A group without one has `max` under version 2, and -1 under version 1.
  const auto tighten = [&](std::istream& quota_file, std::istream& period_file) {
    double quota = 0;
    double period = 0;
    if (quota_file >> quota && period_file >> period && quota > 0 && period > 0) {
      cores = std::min(quota / period, cores.value_or(quota / period));
    }
  };
  for (const fs::path& group : group_folders(root, kUnified)) {
    std::ifstream both(group / "cpu.max");
    tighten(both, both);
  }
  for (const fs::path& group : group_folders(root, "cpu")) {
    std::ifstream quota(group / "cpu.cfs_quota_us");
    std::ifstream period(group / "cpu.cfs_period_us");
    tighten(quota, period);
  }
  return cores;
}

}  // namespace muster::cgroup
