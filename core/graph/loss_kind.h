#pragma once

#include "core/graph/graph.h"

namespace muster::core::graph {

/// Whether the first output adds up terms of the batch's rows, and so grows with their number.
/// Empty if it has such a sum, and yet the losses of a batch's parts would not add up to it.
std::optional<bool> is_sum_over_rows(Graph& graph);

/// Why the first output is not the sum or the mean of those of the batch's parts, weighted by their
/// rows, or by the second output if there is one. Empty if it is.
std::string why_indivisible(Graph& graph, bool is_sum);

}  // namespace muster::core::graph
