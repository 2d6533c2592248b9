#include "core/graph/graph.h"

#include <algorithm>

namespace muster::core::graph {

std::optional<double> Operand::number() const {
  const c10::IValue value =
      constant.isTensor() ? c10::IValue(constant.toTensor().item()) : constant;
  return value.isDouble() || value.isInt() ? std::optional(value.toScalar().toDouble())
                                           : std::nullopt;
}

Operand* Node::operand(std::string_view argument) {
  if (!op) return nullptr;
  const auto place = op->schema().argumentIndexWithName(argument);
  return place ? &operands.at(static_cast<std::size_t>(*place)) : nullptr;
}

bool Node::writes() const {
  // The schemas of the norms do not say that they change their running statistics.
  if (op && op->schema().argumentIndexWithName("running_mean")) return true;
  if (op) return op->schema().is_mutable();
  return kind == Kind::kAssign || std::ranges::any_of(graphs, [](const Graph& inner) {
           return std::ranges::any_of(inner.nodes, &Node::writes);
         });
}

std::string Node::place(const std::vector<ModuleCall>& all_calls) const {
  if (calls.empty() || all_calls[calls.back()].path.empty()) return "its forward";
  return "'" + all_calls[calls.back()].path + "' (" + all_calls[calls.back()].class_name + ")";
}

Slot Graph::add_value(ValueInfo info) {
  values.push_back(std::move(info));
  return static_cast<Slot>(values.size() - 1);
}

}  // namespace muster::core::graph
