#pragma once

#include <vector>

namespace muster::launcher {

/// The physical cores that this process may use, given its affinity and its cgroup's CPU quota.
int usable_cores();

/// The processors of some neighbouring cores, cut along sockets and caches. Ranks share a core only
/// if they outnumber the cores.
std::vector<int> share_of_cpus(int local_rank, int local_size);
/// Confines this process. Returns false, with `errno` set, if it cannot.
bool pin_to(const std::vector<int>& cpus);

}  // namespace muster::launcher
