#pragma once

#include "core/graph/graph.h"

namespace muster::core::graph {

/// Whether the first output adds up terms of the batch's rows, and so grows with their number.
/// Empty if it has such a sum, and yet the losses of a batch's parts would not add up to it.
std::optional<bool> is_sum_over_rows(Graph& graph);

}  // namespace muster::core::graph
