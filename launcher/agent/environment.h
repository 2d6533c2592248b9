#pragma once

#include "base/settings.h"
#include "launcher/platform/process.h"
#include "launcher/rendezvous/messages.h"

namespace muster::launcher {

/// What a worker group's rank with that index gets on top of the launcher's own environment:
/// torchrun's variables, its GPUs and threads, and the settings.
Variables rank_variables(const Settings& settings, const Start& start, int index, int cores);

}  // namespace muster::launcher
