#include "launcher/platform/cores.h"

#include <hwloc.h>
#include <sched.h>

#include <algorithm>
#include <cmath>
#include <memory>

#include "base/cgroup.h"
#include "base/fail.h"

namespace muster::launcher {
namespace {

using Topology = std::unique_ptr<hwloc_topology, decltype(&hwloc_topology_destroy)>;
using CpuSet = std::unique_ptr<hwloc_bitmap_s, decltype(&hwloc_bitmap_free)>;

void check_hwloc(int status) {
  if (status != 0) fail("cannot list the processors: {}", errno_text());
}

/// The part of the machine that this process may use.
Topology allowed_topology() {
  hwloc_topology_t made = nullptr;
  check_hwloc(hwloc_topology_init(&made));
  Topology topology(made, &hwloc_topology_destroy);
  // It would move this process from core to core, to learn what Linux has told already.
  hwloc_topology_set_components(made, HWLOC_TOPOLOGY_COMPONENTS_FLAG_BLACKLIST, "x86");
  check_hwloc(hwloc_topology_load(made));
  const CpuSet affinity(hwloc_bitmap_alloc(), &hwloc_bitmap_free);
  check_hwloc(hwloc_get_cpubind(made, affinity.get(), HWLOC_CPUBIND_THREAD));
  check_hwloc(hwloc_topology_restrict(made, affinity.get(), 0));
  return topology;
}

/// Some virtual machines show processors and no cores.
int depth_of_cores(const Topology& topology) {
  return hwloc_get_type_or_below_depth(topology.get(), HWLOC_OBJ_CORE);
}

}  // namespace

int usable_cores() {
  const Topology topology = allowed_topology();
  const double cores = hwloc_get_nbobjs_by_depth(topology.get(), depth_of_cores(topology));
  const double quota = std::ceil(cgroup::cpu_quota().value_or(cores));
  return std::max(1, static_cast<int>(std::min(cores, quota)));
}

std::vector<int> share_of_cpus(int local_rank, int local_size) {
  const Topology topology = allowed_topology();
  hwloc_obj_t machine = hwloc_get_root_obj(topology.get());
  std::vector<hwloc_cpuset_t> shares(static_cast<std::size_t>(local_size));
  // GCC finds an index of -1 on a path that hwloc rules out with an assertion.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Warray-bounds"
  check_hwloc(hwloc_distrib(topology.get(), &machine, 1, shares.data(), shares.size(),
                            depth_of_cores(topology), 0));
#pragma GCC diagnostic pop
  const hwloc_const_cpuset_t own = shares.at(static_cast<std::size_t>(local_rank));
  std::vector<int> cpus;
  for (int cpu = hwloc_bitmap_first(own); cpu >= 0; cpu = hwloc_bitmap_next(own, cpu)) {
    cpus.push_back(cpu);
  }
  std::ranges::for_each(shares, &hwloc_bitmap_free);
  return cpus;
}

bool pin_to(const std::vector<int>& cpus) {
  std::vector<cpu_set_t> set((std::ranges::max(cpus) / CPU_SETSIZE) + 1);
  const std::size_t bytes = set.size() * sizeof(cpu_set_t);
  for (const int cpu : cpus) CPU_SET_S(cpu, bytes, set.data());
  return ::sched_setaffinity(0, bytes, set.data()) == 0;
}

}  // namespace muster::launcher
