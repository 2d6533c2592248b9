#include "launcher/platform/cores.h"

#include <fmt/format.h>
#include <sched.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <map>
#include <string>

#include "base/cgroup.h"
#include "base/fail.h"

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

}  // namespace

int usable_cores() {
  const auto cores = static_cast<double>(allowed_cores().size());
  const double quota = std::ceil(cgroup::cpu_quota().value_or(cores));
  return std::max(1, static_cast<int>(std::min(cores, quota)));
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
