#pragma once

#include <string>
#include <vector>

#include "core/graph/graph.h"

// Which of the dispatcher's operators a graph may call, and how it calls them.
namespace muster::core::graph {

/// `name` is as in `aten::add.Tensor`. Throws if there is no such operator, or if it can reach
/// outside its tensors. Other namespaces than `aten` must be among the `trusted`.
c10::OperatorHandle find_operator(const std::string& name, const std::vector<std::string>& trusted);

/// Makes the operand what a call from Python would pass for that argument.
void fit_to_argument(Operand& operand, const c10::Argument& argument);
/// The same for a number that is known only when the graph runs.
c10::IValue converted(c10::IValue value, const c10::TypePtr& type);

/// A node for one of ATen's operators. Arguments past the given ones have their defaults.
Node operator_node(const std::string& name, std::vector<Operand> operands);

}  // namespace muster::core::graph
