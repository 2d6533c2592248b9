#pragma once

#include <map>
#include <string>

#include "settings/settings.h"

namespace muster::launcher {

struct Start;

using Variables = std::map<std::string, std::string>;

/// What a crew's rank with that index gets on top of the launcher's own environment: torchrun's
/// variables, its GPUs and threads, and the settings.
Variables rank_variables(const Settings& settings, const Start& start, int index, int cores);

}  // namespace muster::launcher
