#pragma once

#include <torch/optim/optimizer.h>

#include "runtime/replicas/drift.h"

// What must be the same in the ranks' optimizers, for equal gradients to give equal steps.
namespace muster::detail {

using Optimizers = std::vector<torch::optim::Optimizer*>;

/// A line for each option of each group. Of an optimizer of the user's own, only the rates.
std::vector<std::string> describe_options(const Optimizers& optimizers);
/// Collective. Throws unless all ranks have those lines.
void require_same_options(core::ProcessGroup& process_group, const std::vector<std::string>& lines);

/// Collective. Throws unless the `replicas` of each rank have the same state for these trained
/// tensors, as far as it is of LibTorch's own kinds.
void require_same_state(core::ProcessGroup& process_group, core::ProcessGroup& replicas,
                        const Optimizers& optimizers, const std::vector<Replicated>& trained);

}  // namespace muster::detail
