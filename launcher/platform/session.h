#pragma once

#include <sys/types.h>

// A rank leads a session, which is all that it has started. A process group would miss what runs
// under `timeout`, or under a shell with job control.
namespace muster::launcher {

void signal_session(pid_t coordinator, int signal);

/// Kills all of it, and removes what that leaves in /dev/shm.
void end_session(pid_t coordinator);

}  // namespace muster::launcher
