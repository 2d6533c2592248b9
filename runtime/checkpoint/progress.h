#pragma once

#include "runtime/checkpoint/load_plan.h"
#include "runtime/checkpoint/parts.h"
#include "runtime/step/training.h"

// How far a run has come, in a checkpoint: its schedulers, loss scale and random numbers.
namespace muster::state {

void capture_progress(detail::Training& training, nlohmann::json& state, Part& own);
void restore_progress(detail::Training& training, LoadPlan& load_plan);

/// The checkpoint's list of that name, if it has as many as the program. Otherwise it objects.
const nlohmann::json* list_of(LoadPlan& load_plan, const std::string& name, std::size_t count);

}  // namespace muster::state
