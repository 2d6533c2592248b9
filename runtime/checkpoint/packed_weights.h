#pragma once

#include "runtime/checkpoint/load_plan.h"
#include "runtime/models/prepared_models.h"

// A checkpoint holds quantised weights that came from no file as they are packed.
namespace muster::state {

/// Adds to the model's entry in the manifest.
void capture_packing(const detail::PreparedModels::Listing& model,
                     const detail::BaseChecksums& left_out, nlohmann::json& saved);

/// Objects to another quantisation, and has int4 from another kind of processor packed anew.
void restore_packing(const detail::PreparedModels& models,
                     const detail::PreparedModels::Listing& model,
                     const detail::BaseChecksums& left_out, const nlohmann::json& saved,
                     LoadPlan& load_plan);

}  // namespace muster::state
