#pragma once

#include <muster/pipeline.h>

#include "parallel/pipeline/balance.h"
#include "runtime/models/distribute.h"

// Which layers and tensors each rank of a pipeline has. None of it communicates.
namespace muster::detail {

/// Empty if the loss of a batch is that of its parts.
std::string why_indivisible(ModuleRef model, const Layers& layers);

/// With what the launcher's settings and the defaults make of the empty ones.
PipelineOptions completed(PipelineOptions options, const Job& job, ModuleRef model,
                          const Layers& layers);

/// Throws if the model does not fit the mesh, and names those that it would.
pp::Cuts choose_cuts(const Layers& layers, const PipelineOptions& options, const Job& job);

/// A tensor that no layer lists is on the first rank. Empty for a pipeline of one.
StagePlacement place_tensors(const core::NamedTensors& model, const Layers& layers,
                             const pp::Cuts& cuts, int ranks);

}  // namespace muster::detail
