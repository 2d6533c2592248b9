#pragma once

#include "launcher/plan/plan.h"

namespace muster::launcher {

/// The commands and variables with which this launcher would start its ranks, as a shell script.
/// Nothing is started, and no socket is opened.
std::string describe_launch(const Plan& plan);

}  // namespace muster::launcher
