#pragma once

#include "core/comm/mesh.h"
#include "core/model/loader.h"
#include "core/model/strategy.h"
#include "parallel/tensor/plan.h"

namespace muster::tp {

/// Makes the strategy that trains each rank's slices along the data-parallel axes. It is given them
/// as the flat parameters of a model, and must call `load` for each with the part that it keeps.
using MakeDataParallel = std::function<std::shared_ptr<core::Strategy>(
    const core::NamedTensors& slices, const core::LoadShard& load)>;

/// Collective. Slices the parameters along the mesh's tensor axis, taking their values from
/// `load_part`. They keep their shapes; see Note [Sliced tensors]. `are_sharded` tells whether
/// `make_inner` gives the slices memory of its own, as FSDP does.
std::shared_ptr<core::Strategy> make_strategy(const core::Mesh& mesh,
                                              const core::NamedTensors& model,
                                              const std::vector<SlicedParameter>& parameters,
                                              const core::LoadShard& load_part, bool are_sharded,
                                              const MakeDataParallel& make_inner);

}  // namespace muster::tp
