#pragma once

#include "apps/train/passes.h"

namespace muster::train {

/// For the trackers, which make a folder of that name.
inline constexpr const char* kProjectName = "muster-train";

/// Trains a prepared model. Returns false if it was pre-empted, and has saved a checkpoint instead.
bool fit(Accelerator& accelerator, Task& task, Passes& passes, Dataset dataset,
         std::optional<Dataset> held_out, const Arguments& arguments);

}  // namespace muster::train
