#pragma once

#include "launcher/messages.h"
#include "launcher/process.h"
#include "settings/settings.h"

namespace muster::launcher {

/// What a crew's rank with that index gets on top of the launcher's own environment: torchrun's
/// variables, its GPUs and threads, and the settings.
Variables rank_variables(const Settings& settings, const Start& start, int index, int cores);

}  // namespace muster::launcher
