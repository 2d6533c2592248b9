#pragma once

#include <string>

#include "base/settings.h"

// The sizes of the model-parallel axes, in words for the user.
namespace muster {

/// As in `--pp-size 2 --tp-size 4`. Empty if all ranks are data-parallel.
std::string mesh_flags(const Settings& settings);

/// What to give instead of sizes that do not divide `ranks`: the nearest meshes that do and have at
/// most `max_pp_size` ranks in a pipeline.
std::string meshes_that_fit(const Settings& settings, int ranks, int max_pp_size = kMaxProcesses);

}  // namespace muster
