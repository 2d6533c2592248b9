#pragma once

#include "launcher/plan/plan.h"
#include "launcher/platform/events.h"

namespace muster::launcher {

/// Runs this machine's ranks of an elastic job, and leads it when that falls to this launcher.
/// Returns the job's status. See Note [Elastic jobs].
int take_part(Events& events, const Plan& plan);

}  // namespace muster::launcher
