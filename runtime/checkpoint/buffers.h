#pragma once

#include "runtime/checkpoint/load_plan.h"
#include "runtime/checkpoint/parts.h"
#include "runtime/models/prepared_models.h"

// A model's buffers in a checkpoint. They may change their shapes, and differ between the ranks.
namespace muster::state {

/// Collective. Adds this rank's buffers to `own` where rank 0's cannot stand for them. Returns the
/// model's entry in the manifest. `part` is the name of its part.
nlohmann::json capture_buffers(core::ProcessGroup& process_group,
                               const detail::PreparedModels::Listing& model,
                               const std::string& part, Part& own);
void restore_buffers(const core::ProcessGroup& process_group,
                     const detail::PreparedModels::Listing& model, const std::string& part,
                     const nlohmann::json& saved, LoadPlan& load_plan);

}  // namespace muster::state
