#pragma once

#include <muster/accelerator_options.h>

#include <muster/parallel_plan.h>
#include "ddp/ddp.h"
#include "fsdp/options.h"
#include "runtime/ranks/job.h"

// What the settings and an Accelerator's options mean for the parts of the runtime.
namespace muster::detail {

/// The job's settings, overridden by the options that are set.
Settings settings_with(Job& job, const AcceleratorOptions& options);
/// What the ranks must agree on in order to train together.
std::vector<std::string> describe_training(const Settings& settings, const Job& job);

std::optional<at::ScalarType> compute_type(const Settings& settings);
ddp::Options ddp_options(const Settings& settings);
/// How many data-parallel ranks share one copy of the model.
int shard_size(const Settings& settings, const Job& job, const ParallelPlan& plan);
/// Empty if nothing is sharded or offloaded, which leaves the work to DDP.
std::optional<fsdp::Options> fsdp_options(const Settings& settings, const Job& job,
                                          const ParallelPlan& plan);

}  // namespace muster::detail
