#pragma once

#include "runtime/checkpoint/load_plan.h"
#include "runtime/checkpoint/parts.h"
#include "runtime/optim/state/state_store.h"
#include "runtime/step/training.h"

// An optimizer in a checkpoint. `name` is that of its part.
namespace muster::state {

/// Throws if it may have state that a checkpoint cannot reach.
void require_savable(const torch::optim::Optimizer& optimizer);

/// Collective. Adds its tensors to `parts`, and to `own` what its own `save` writes. Returns the
/// rest.
nlohmann::json capture_optimizer(const detail::PreparedModels& models,
                                 detail::OptimizerRecord& record, const std::string& name,
                                 std::vector<Part>& parts, Part& own);
void restore_optimizer(const detail::PreparedModels& models, detail::StateStore& store,
                       detail::OptimizerRecord& record, const std::string& name,
                       const nlohmann::json& saved, LoadPlan& load_plan);

}  // namespace muster::state
