#include "launcher/cores.h"

#include <fmt/format.h>
#include <sched.h>

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <limits>
#include <map>
#include <string>

#include "settings/fail.h"
#include "settings/memory.h"

namespace muster::launcher {
namespace {

/// Each holds 1024 processors.
constexpr int kCpuSets = 8;

/// The number that one of the processor's topology files starts with.
int topology(int cpu, const char* file, int otherwise) {
  int number = 0;
  return std::ifstream(fmt::format("/sys/devices/system/cpu/cpu{}/topology/{}", cpu, file)) >>
                 number
             ? number
             : otherwise;
}

/// The processors that this process may use, by physical core, and one package after another.
std::vector<std::vector<int>> allowed_cores() {
  std::vector<cpu_set_t> allowed(kCpuSets);
  const std::size_t bytes = allowed.size() * sizeof(cpu_set_t);
  if (::sched_getaffinity(0, bytes, allowed.data()) != 0) {
    fail("cannot list the processors: {}", errno_text());
  }
  std::map<std::pair<int, int>, std::vector<int>> by_core;
  for (int cpu = 0; cpu < kCpuSets * CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET_S(cpu, bytes, allowed.data())) continue;
    by_core[{topology(cpu, "physical_package_id", 0), topology(cpu, "thread_siblings_list", cpu)}]
        .push_back(cpu);
  }
  std::vector<std::vector<int>> cores;
  cores.reserve(by_core.size());
  for (auto& [place, cpus] : by_core) cores.push_back(std::move(cpus));
  return cores;
}

int cores_in_quota() {
  int cores = std::numeric_limits<int>::max();
  for (const std::filesystem::path& group : cgroup_folders()) {
    std::ifstream file(group / "cpu.max");
    double quota = 0;
    double period = 0;
    if (file >> quota >> period) {
      cores = std::min(cores, static_cast<int>(std::ceil(quota / period)));
    }
  }
  return cores;
}

}  // namespace

int usable_cores() {
  return std::max(1, std::min(static_cast<int>(allowed_cores().size()), cores_in_quota()));
}

std::vector<int> share_of_cpus(int local_rank, int local_size) {
  const std::vector<std::vector<int>> cores = allowed_cores();
  const auto start_of = [&](int rank) {
    return cores.size() * static_cast<std::size_t>(rank) / static_cast<std::size_t>(local_size);
  };
  std::vector<int> cpus = cores[start_of(local_rank)];
  for (std::size_t core = start_of(local_rank) + 1; core < start_of(local_rank + 1); ++core) {
    cpus.insert(cpus.end(), cores[core].begin(), cores[core].end());
  }
  return cpus;
}

bool pin_to(const std::vector<int>& cpus) {
  std::vector<cpu_set_t> set(kCpuSets);
  const std::size_t bytes = set.size() * sizeof(cpu_set_t);
  for (const int cpu : cpus) CPU_SET_S(cpu, bytes, set.data());
  return ::sched_setaffinity(0, bytes, set.data()) == 0;
}

}  // namespace muster::launcher
