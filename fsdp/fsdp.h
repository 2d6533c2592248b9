#pragma once

#include "core/comm/mesh.h"
#include "core/model/loader.h"
#include "core/model/strategy.h"
#include "fsdp/options.h"
#include "fsdp/requests.h"
#include "fsdp/unit_plan.h"

namespace muster::fsdp {

/// Those of the model's parameters that are in a unit, in the model's order.
std::vector<at::Tensor> planned_parameters(const core::NamedTensors& model,
                                           const std::vector<FsdpUnit>& plan);

/// Collective. Shards the planned parameters, taking their values from `load`; from then on they
/// are hollow, and are gathered a unit at a time as operators use them. Other tensors are not its
/// concern.
std::shared_ptr<core::Strategy> make_strategy(const core::DataParallelGroups& groups,
                                              const core::NamedTensors& model,
                                              const std::vector<FsdpUnit>& plan,
                                              const Options& options, Requests& requests,
                                              const core::LoadShard& load);

}  // namespace muster::fsdp
