#pragma once

#include "runtime/checkpoint/load_plan.h"
#include "runtime/models/prepared_models.h"

// What a checkpoint says of a model with LoRA adapters. See Note [A checkpoint without its base].
namespace muster::state {

/// Collective. Adds to the model's entry in the manifest. Returns the parameters to leave out.
detail::BaseChecksums capture_adapters(const detail::PreparedModels& models,
                                       const detail::PreparedModels::Listing& model,
                                       nlohmann::json& saved);

/// Collective. Objects to another base or another scale. Returns the parameters that were left out.
detail::BaseChecksums check_adapters(const detail::PreparedModels& models,
                                     const detail::PreparedModels::Listing& model,
                                     const nlohmann::json& saved, LoadPlan& load_plan);

}  // namespace muster::state
