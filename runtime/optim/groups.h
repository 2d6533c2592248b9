#pragma once

#include "runtime/step/training.h"

// What an optimizer's groups hold once its parameters are prepared.
namespace muster::detail {

/// Points the groups at what is really stepped, each tensor once: LibTorch would step a tied weight
/// as often as it is listed. It runs at each call, for groups that were added later, and is
/// collective if they have tensors of no prepared model.
void adopt_parameters(Training& training, OptimizerRecord& record);

/// Whether its groups hold shards.
bool holds_shards(const PreparedModels& models, const torch::optim::Optimizer& optimizer);
/// Cuts state that was loaded for whole parameters down to this rank's shards.
void shard_loaded_state(const PreparedModels& models, torch::optim::Optimizer& optimizer);

}  // namespace muster::detail
