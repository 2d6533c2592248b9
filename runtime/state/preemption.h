#pragma once

namespace muster::state {

/// From now on, SIGTERM and SIGUSR1 are noted instead of ending the process.
void catch_preemption();
/// Whether one has come since the last call.
bool take_preemption();

}  // namespace muster::state
