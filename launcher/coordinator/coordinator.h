#pragma once

#include "launcher/plan/plan.h"
#include "launcher/platform/events.h"

namespace muster::launcher {

/// Gathers the node agents, starts the ranks, and decides how the job ends. Returns its status.
/// `listener` is empty for a job that has no node agents, and `host` is the name by which they
/// reach this machine. See Note [The coordinator and its agents].
int lead(Events& events, const Plan& plan, Descriptor listener, std::string host);

}  // namespace muster::launcher
