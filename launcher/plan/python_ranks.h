#pragma once

#include "launcher/plan/plan.h"
#include "launcher/platform/process.h"

// Ranks in Python read none of Muster's variables. Those on Accelerate read its own.
namespace muster::launcher {

/// The settings, as `accelerate launch` would pass them. Those that are at their defaults are left
/// out, because Accelerate prefers some variables to the program's own arguments.
Variables accelerate_variables(const Settings& settings);

/// Throws if the program is in Python, and a setting of its training cannot reach it.
void check_python_settings(const Plan& plan);

}  // namespace muster::launcher
