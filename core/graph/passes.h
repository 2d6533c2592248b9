#pragma once

#include <functional>

#include "core/graph/graph.h"

// Rewriting that any graph may have, and that leaves its results as they are.
namespace muster::core::graph {

/// How often each slot is read, by nodes and as an output.
std::vector<int> count_reads(const Graph& graph);

/// For each input, whether a node changes it, or a view of it.
std::vector<bool> changed_inputs(const Graph& graph);

/// Removes the nodes that neither an output needs nor have an effect.
void prune(Graph& graph);

/// For each call that is `chosen` and in no other such, moves its nodes into a graph of their own,
/// which a node of that kind runs. That node's tensors come before its numbers.
void outline_calls(Graph& graph, Node::Kind kind, const std::function<bool(std::size_t)>& chosen);

/// Fills in the nodes' `last_uses`, so it comes after all other passes.
void find_last_uses(Graph& graph);

}  // namespace muster::core::graph
