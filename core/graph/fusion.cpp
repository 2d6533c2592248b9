#include "core/graph/fusion.h"

#include <ATen/core/Reduction.h>

#include <cmath>
#include <numbers>

#include "core/graph/operators.h"
#include "core/graph/passes.h"

namespace muster::core::graph {
namespace {

/// Follows values back to the nodes that compute them.
class Producers {
 public:
  explicit Producers(Graph& graph) : reads_(count_reads(graph)), nodes_(graph.values.size()) {
    for (Node& node : graph.nodes) {
      if (node.op && node.results.size() == 1) nodes_[node.results.front()] = &node;
    }
  }

  /// Null unless the operand is an operator's one result.
  Node* of(const Operand& operand) const {
    return operand.kind == Operand::Kind::kValue ? nodes_[operand.slot] : nullptr;
  }

  /// The same, if nothing else reads it.
  Node* of_private(const Operand& operand) const {
    return of(operand) != nullptr && reads_[operand.slot] == 1 ? of(operand) : nullptr;
  }

 private:
  std::vector<int> reads_;
  std::vector<Node*> nodes_;
};

bool is_number(const Operand& operand, double wanted) {
  const std::optional<double> found = operand.number();
  return found && std::abs(*found - wanted) <= 1e-7 * wanted;
}

bool is_same_value(const Operand& first, const Operand& second) {
  return first.kind == Operand::Kind::kValue && first.slot == second.slot;
}

/// From the first node to the one before the last.
bool any_writes(const Node* first, const Node* last) {
  return std::any_of(first, last, std::mem_fn(&Node::writes));
}

/// The `x` of `0.5 * x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3)))`.
std::optional<Operand> match_gelu(const Node& product, const Producers& producers) {
  // The node that gives that operand, if it is that operator with that number after its first.
  const auto step = [&](const Node* from, std::size_t place, std::string_view name,
                        std::optional<double> number = {}) -> const Node* {
    const Node* node = from != nullptr ? producers.of_private(from->operands[place]) : nullptr;
    const bool fits = node != nullptr && node->name == name &&
                      (!number || is_number(node->operands[1], *number)) &&
                      (name != "aten::add.Tensor" || is_number(node->operands[2], 1));
    return fits ? node : nullptr;
  };
  if (product.name != "aten::mul.Tensor") return std::nullopt;
  const Node* half = step(&product, 0, "aten::mul.Tensor", 0.5);
  const Node* tanh = step(step(&product, 1, "aten::add.Tensor", 1), 0, "aten::tanh");
  const Node* sum = step(step(tanh, 0, "aten::mul.Tensor", std::sqrt(2 / std::numbers::pi)), 0,
                         "aten::add.Tensor");
  const Node* cube =
      step(step(sum, 1, "aten::mul.Tensor", 0.044715), 0, "aten::pow.Tensor_Scalar", 3);
  if (half == nullptr || cube == nullptr || any_writes(std::min(half, cube), &product)) {
    return std::nullopt;
  }
  const Operand& x = half->operands[0];
  if (!is_same_value(x, sum->operands[0]) || !is_same_value(x, cube->operands[0])) {
    return std::nullopt;
  }
  return x;
}

void replace(Node& node, Node replacement) {
  replacement.results = std::move(node.results);
  replacement.calls = std::move(node.calls);
  node = std::move(replacement);
}

Node identity_of(const Operand& operand) {
  return {.kind = Node::Kind::kIdentity, .name = "identity", .operands = {operand}};
}

/// What does to a linear layer's input what `node` does to its result. Empty if it touches the last
/// dimension, or rounds.
std::optional<Node> before_the_layer(const Node& node, const Graph& graph, std::int64_t width) {
  const ValueInfo& from = graph.values[node.operands[0].slot];
  const ValueInfo& to = graph.values[node.results[0]];
  if (from.sizes.empty() || to.sizes.empty() || from.sizes.back() != to.sizes.back() ||
      from.sizes.back() < 0) {
    return std::nullopt;
  }
  const std::string_view name = node.op->schema().name();
  if (name == "aten::to" || name == "aten::contiguous" || name == "aten::alias") {
    const bool is_exact =
        to.dtype == from.dtype || (to.dtype == at::kFloat && from.dtype != at::kDouble);
    return is_exact ? std::optional(identity_of(node.operands[0])) : std::nullopt;
  }
  if (node.name == "aten::view" || node.name == "aten::reshape") {
    Operand sizes = node.operands[1];
    if (sizes.elements.empty()) return std::nullopt;
    sizes.elements.back() = {.constant = width};
    return operator_node("aten::reshape", {node.operands[0], sizes});
  }
  const bool flattens = node.name == "aten::flatten.using_ints";
  if (!flattens && node.name != "aten::slice.Tensor" && node.name != "aten::select.int") {
    return std::nullopt;
  }
  const c10::IValue& dim = node.operands[flattens ? 2 : 1].constant;
  const bool is_earlier =
      dim.isInt() && dim.toInt() != -1 && dim.toInt() + 1 < std::ssize(from.sizes);
  return is_earlier ? std::optional(node) : std::nullopt;
}

/// Whether it takes one class for each row, and weighs the classes alike.
bool is_plain_cross_entropy(Node& node, const Graph& graph) {
  if (node.name != "aten::cross_entropy_loss" && node.name != "aten::nll_loss_nd") return false;
  const Operand& labels = *node.operand("target");
  return labels.kind == Operand::Kind::kValue && graph.values[labels.slot].dtype == at::kLong &&
         node.operand("weight")->is_none();
}

void fuse_loss(Node& loss, const Graph& graph, const Producers& producers) {
  if (loss.name != "aten::cross_entropy_loss" || !is_plain_cross_entropy(loss, graph)) return;
  std::vector<Node*> views;
  Node* layer = producers.of_private(loss.operands[0]);
  while (layer != nullptr && layer->name != "aten::linear" && !layer->operands.empty()) {
    views.push_back(layer);
    layer = producers.of_private(layer->operands[0]);
  }
  if (layer == nullptr || layer->name != "aten::linear" ||
      layer->operands[1].kind != Operand::Kind::kValue || any_writes(layer, &loss)) {
    return;
  }
  const std::vector<std::int64_t>& weight = graph.values[layer->operands[1].slot].sizes;
  if (weight.size() != 2 || weight[1] <= 0 ||
      graph.values[loss.operands[0].slot].sizes.size() != 2) {
    return;
  }
  std::vector<Node> moved;
  for (const Node* view : views) {
    std::optional<Node> earlier = before_the_layer(*view, graph, weight[1]);
    if (!earlier) return;
    moved.push_back(std::move(*earlier));
  }
  for (std::size_t i = 0; i < views.size(); ++i) replace(*views[i], std::move(moved[i]));
  replace(loss, {.kind = Node::Kind::kFusedLoss,
                 .name = "linear_cross_entropy",
                 .operands = {loss.operands[0], layer->operands[1], layer->operands[2],
                              *loss.operand("target"), *loss.operand("reduction"),
                              *loss.operand("ignore_index"), *loss.operand("label_smoothing")}});
  replace(*layer, identity_of(layer->operands[0]));
}

}  // namespace

void fuse_gelu(Graph& graph) {
  const Producers producers(graph);
  for (Node& node : graph.nodes) {
    if (const std::optional<Operand> x = match_gelu(node, producers)) {
      replace(node, operator_node("aten::gelu", {*x, {.constant = "tanh"}}));
    }
  }
}

void fuse_losses(Graph& graph) {
  const Producers producers(graph);
  for (Node& node : graph.nodes) fuse_loss(node, graph, producers);
}

void add_label_count(Graph& graph) {
  Node* loss = Producers(graph).of(graph.outputs.front());
  if (loss == nullptr || !is_plain_cross_entropy(*loss, graph) ||
      !is_number(*loss->operand("reduction"), at::Reduction::Mean)) {
    return;
  }
  Node counts =
      operator_node("aten::ne.Scalar", {*loss->operand("target"), *loss->operand("ignore_index")});
  counts.results = {graph.add_value({.is_tensor = true})};
  Node sum = operator_node("aten::sum", {Operand::value(counts.results.front())});
  sum.results = {graph.add_value({.is_tensor = true})};
  graph.outputs.push_back(Operand::value(sum.results.front()));
  graph.nodes.insert(graph.nodes.begin() + (loss - graph.nodes.data()) + 1, {counts, sum});
}

}  // namespace muster::core::graph
