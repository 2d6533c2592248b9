#pragma once

#include <string>

#include "core/graph/schema.h"

namespace muster::core::graph {

/// An export has the `forward` of an `autograd.Function`, and not its `backward`. Each of these
/// is the place of one in Python's source, or empty.
struct LostBackward {
  /// The derivative of what the graph has cannot be the gradient that was meant.
  std::string wrong;
  /// It may be: many are only written to save time or memory.
  std::string unknown;
};

/// Goes by the stack traces of the nodes.
LostBackward find_lost_backward(const Json& graph);

}  // namespace muster::core::graph
