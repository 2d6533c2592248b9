#include "launcher/cores.h"

#include <fmt/format.h>
#include <sched.h>

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <limits>
#include <set>
#include <string>
#include <thread>

namespace muster::launcher {
namespace {

int cores_in_affinity() {
  cpu_set_t allowed;
  if (::sched_getaffinity(0, sizeof allowed, &allowed) != 0) {
    return static_cast<int>(std::thread::hardware_concurrency());
  }
  std::set<std::string> cores;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &allowed)) continue;
    std::ifstream file(
        fmt::format("/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", cpu));
    std::string siblings;
    cores.insert(file >> siblings ? siblings : std::to_string(cpu));
  }
  return static_cast<int>(cores.size());
}

/// The tightest `cpu.max` from this process's cgroup (version 2) up to the root.
int cores_in_quota() {
  int cores = std::numeric_limits<int>::max();
  std::ifstream membership("/proc/self/cgroup");
  for (std::string line; std::getline(membership, line);) {
    if (!line.starts_with("0::/")) continue;
    for (std::filesystem::path group = line.substr(4);; group = group.parent_path()) {
      std::ifstream file("/sys/fs/cgroup" / group / "cpu.max");
      double quota = 0;
      double period = 0;
      if (file >> quota >> period) {
        cores = std::min(cores, static_cast<int>(std::ceil(quota / period)));
      }
      if (!group.has_relative_path()) break;
    }
  }
  return cores;
}

}  // namespace

int usable_cores() { return std::max(1, std::min(cores_in_affinity(), cores_in_quota())); }

}  // namespace muster::launcher
