#pragma once

#include <muster/options.h>
#include <torch/nn/module.h>

#include "core/model/named_tensors.h"
#include "fsdp/requests.h"
#include "runtime/models/distributed_model.h"
#include "runtime/ranks/job.h"

namespace muster::detail {

/// For each of a model's tensors, in the order of `NamedTensors`: the pipeline ranks that use it.
/// Empty for a model that is no pipeline.
using StagePlacement = std::vector<std::vector<int>>;

/// What it takes to spread one model over the ranks.
struct Distribution {
  const Job& job;
  const Settings& settings;
  /// All ranks, labelled for this model.
  core::ProcessGroup& world;
  const torch::nn::Module& module;
  const core::NamedTensors& named_tensors;
  const PrepareOptions& options;
  const StagePlacement& placement;
  fsdp::Requests& requests;
  /// See `ddp::Options::reduces_last`.
  std::function<bool()> reduces_last;
};

/// The plan in words, which all ranks must agree on.
std::vector<std::string> describe_parallel_plan(const ParallelPlan& plan);

/// Collective. Carries out the model's plan and gives its tensors their values. Returns a strategy
/// for each kind of parameter that it has: sliced, sharded or whole, and in a pipeline those for
/// each set of stages and one for the rest. A job of one rank may need
/// none.
std::vector<std::unique_ptr<DistributedModel>> distribute(const Distribution& order);

}  // namespace muster::detail
