#pragma once

#include "core/model/loader.h"
#include "core/model/strategy.h"
#include "fsdp/unit_plan.h"

namespace muster::fsdp {

/// Collective. Shards the model's parameters, taking their values from `loader`; from then on they
/// are hollow, and are gathered a unit at a time as operators use them. Buffers are not its
/// concern.
std::shared_ptr<core::Strategy> make_strategy(core::Communicator& communicator,
                                              const core::Inventory& model,
                                              const std::vector<UnitPlan>& plan,
                                              core::WeightLoader& loader);

}  // namespace muster::fsdp
