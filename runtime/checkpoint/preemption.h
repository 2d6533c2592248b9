#pragma once

namespace muster::state {

/// From now on, SIGTERM, SIGUSR1 and the first SIGINT are noted instead of ending the process.
void catch_preemption();
/// Whether one has come since the last call.
bool take_preemption();

}  // namespace muster::state
