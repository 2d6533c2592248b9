#pragma once

#include "core/graph/graph.h"

// Patterns of nodes that one kernel computes faster and in less memory. Call `prune` afterwards.
namespace muster::core::graph {

/// GELU in its tanh form, where a model spells the formula out.
void fuse_gelu(Graph& graph);

/// A linear layer whose result, through views and a cast, only a cross-entropy reads.
void fuse_losses(Graph& graph);

/// If the first output is a cross-entropy's mean over its labels, adds their number as an output.
void add_label_count(Graph& graph);

}  // namespace muster::core::graph
