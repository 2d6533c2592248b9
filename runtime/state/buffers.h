#pragma once

#include "runtime/prepared_models.h"
#include "runtime/state/parts.h"
#include "runtime/state/restoration.h"

// A model's buffers in a checkpoint. They may change their shapes, and differ between the ranks.
namespace muster::state {

/// Collective. Adds this rank's buffers to `own` where rank 0's cannot stand for them. Returns the
/// model's entry in the manifest. `part` is the name of its part.
nlohmann::json capture_buffers(core::ProcessGroup& process_group,
                               const detail::PreparedModels::Listing& model,
                               const std::string& part, Part& own);
void restore_buffers(const core::ProcessGroup& process_group,
                     const detail::PreparedModels::Listing& model, const std::string& part,
                     const nlohmann::json& saved, Restoration& restoration);

}  // namespace muster::state
