#pragma once

#include <map>
#include <string>

#include "settings/settings.h"

namespace muster::launcher {

using Variables = std::map<std::string, std::string>;

/// What a rank gets on top of the launcher's own environment: torchrun's variables, its thread
/// count and the settings.
Variables rank_variables(const Settings& settings, int rank, int port, int cores);

}  // namespace muster::launcher
