#pragma once

#include <string>
#include <vector>

#include "settings/settings.h"

namespace muster::launcher {

/// Starts the ranks, supervises them to the end and returns the job's exit status. It takes over
/// the process's signals, and no other thread may be running.
int run_job(const Settings& settings, const std::vector<std::string>& command);

}  // namespace muster::launcher
