#pragma once

#include "runtime/state/parts.h"
#include "runtime/state/restoration.h"
#include "runtime/training.h"

// How far a run has come, in a checkpoint: its schedulers, loss scale and random numbers.
namespace muster::state {

void capture_progress(detail::Training& training, nlohmann::json& state, Part& own);
void restore_progress(detail::Training& training, Restoration& restoration);

/// The checkpoint's list of that name, if it has as many as the program. Otherwise it objects.
const nlohmann::json* list_of(Restoration& restoration, const std::string& name, std::size_t count);

}  // namespace muster::state
