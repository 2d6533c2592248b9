#pragma once

#include "launcher/events.h"
#include "launcher/plan.h"

namespace muster::launcher {

/// Gathers the followers, starts the ranks, and decides how the job ends. Returns its status.
/// `listener` is empty for a job that has no followers, and `host` is the name by which they reach
/// this machine. See Note [Leader and followers].
int lead(Events& events, const Plan& plan, Descriptor listener, std::string host);

}  // namespace muster::launcher
