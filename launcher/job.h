#pragma once

#include <string>
#include <vector>

#include "base/settings.h"

namespace muster::launcher {

/// Runs this machine's part of a job to its end. Returns 0, the status of the first rank that
/// failed, or 128 plus the signal that stopped it.
int run_job(const Settings& settings, const std::vector<std::string>& command);

/// Runs one rank, under mpirun, for the launcher at that address.
int run_agent(const std::string& host, int port, const std::string& job);

}  // namespace muster::launcher
