#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <vector>

// Note [Recomputation]
// A checkpointed block builds its graph as usual, but the tensors that autograd saves go to hooks,
// which drop them. When the backward pass first asks for one, the block is called again, and what
// that call saves is handed to the first graph by position. So autograd sees one ordinary graph.
// The interceptor follows both calls, so that the second finds the tensors and the random numbers
// that the first did, leaves no change behind, and is an error if it computes something else.
namespace muster::core {

using Tensors = std::vector<at::Tensor>;

struct RecomputedBlock {
  /// Each returns the tensors of the block's result. `again` gets stand-ins for `inputs`.
  std::function<Tensors()> first;
  std::function<Tensors(const Tensors&)> again;
  Tensors inputs;
  /// These may change behind the operators' backs, or before the backward pass.
  Tensors buffers;
  /// If it is true of a tensor that the block reads, the block keeps its activations after all.
  std::function<bool(const at::Tensor&)> exempts;
};

/// Calls `block.first`, and keeps none of its activations.
void call_with_recomputation(RecomputedBlock block);

}  // namespace muster::core
