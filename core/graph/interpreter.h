#pragma once

#include <functional>
#include <memory>

#include "core/graph/graph.h"

namespace muster::core::graph {

using Values = std::vector<c10::IValue>;
using Tensors = std::vector<at::Tensor>;

/// What one call of a model runs under. A checkpointed block keeps it for the backward pass.
struct Context {
  /// Calls `first` now, and `again` in the backward pass. It is given the block's inputs and its
  /// buffers too.
  using Checkpoint =
      std::function<void(std::function<Tensors()> first,
                         std::function<Tensors(const Tensors&)> again, Tensors, Tensors)>;

  /// It owns the graphs as well.
  std::shared_ptr<const std::vector<ModuleCall>> calls;
  c10::Device device;
  /// For each module.
  std::vector<bool> is_training;
  /// Empty: blocks keep their activations.
  Checkpoint checkpoint;
};

/// Calls the graph's operators through the dispatcher, and lets go of each value at its last use.
Values run_graph(const Graph& graph, Values inputs, const std::shared_ptr<const Context>& context);

/// Runs only some of its nodes, on `frame`, which has a value for each slot.
void run_nodes(const Graph& graph, const std::vector<std::size_t>& nodes, Values& frame,
               const std::shared_ptr<const Context>& context);

}  // namespace muster::core::graph
