#pragma once

#include "launcher/config/resolve.h"

namespace muster::cli {

/// Compares what a config file expects with where the launch is. Throws if the file would split
/// srun's tasks into separate jobs, and says so if its GPUs are missing.
void check_surroundings(const configuration::Resolution& resolution);

}  // namespace muster::cli
