#pragma once

#include <string>
#include <vector>

#include "base/seconds.h"

namespace muster::launcher {

/// Runs a short command and returns what it prints. Throws if it cannot start, fails, or outlasts
/// `limit`; with the command's own words, if it has any.
std::string capture(const std::vector<std::string>& command, Seconds limit);

}  // namespace muster::launcher
