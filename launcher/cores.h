#pragma once

namespace muster::launcher {

/// The physical cores that this process may use, given its affinity and its cgroup's CPU quota.
int usable_cores();

}  // namespace muster::launcher
