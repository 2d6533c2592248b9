#pragma once

#include <map>

#include "core/graph/graph.h"

namespace muster::core::graph {

/// The modes that a model was exported in.
struct ExportedModes {
  /// True as well if nothing in the graph tells.
  bool is_training = true;
  /// The places of the modules that were in the other mode than the model.
  std::vector<std::size_t> exceptions{};
};

/// An export bakes in whether dropout and batch norms train. This makes them follow their modules.
/// `counters` has the slot of each module's `num_batches_tracked`. Unless `keeps_noise`, a graph
/// that draws other random numbers evaluates only if it was exported so.
ExportedModes unbake_modes(Graph& graph, const std::vector<ModuleCall>& calls,
                           const std::map<std::size_t, Slot>& counters, bool keeps_noise);

[[noreturn]] void refuse_evaluation(const Node& node, const std::vector<ModuleCall>& calls);
/// Calls that for the first node that would, if all modules evaluated.
void require_evaluable(const Graph& graph, const std::vector<ModuleCall>& calls);

/// Gives all dropout that rate, attention's too. Call it before `unbake_modes`.
void set_dropout(Graph& graph, double rate);

}  // namespace muster::core::graph
