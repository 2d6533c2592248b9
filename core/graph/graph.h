#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <optional>
#include <string>
#include <vector>

#include "core/graph/arithmetic.h"

// A graph of torch.export, as the interpreter runs it. Each value has a slot in its graph's frame,
// and is assigned once.
namespace muster::core::graph {

using Slot = int;
/// For a result that nothing reads.
inline constexpr Slot kNoSlot = -1;

struct Operand {
  enum class Kind : std::uint8_t {
    kConstant,
    kValue,
    kList,
    /// The device that the model is on, in place of the one that it was exported on.
    kDevice,
    /// Its first element while the node's module trains, and else its second.
    kByMode,
  };

  Kind kind = Kind::kConstant;
  c10::IValue constant{};
  Slot slot = kNoSlot;
  std::vector<Operand> elements{};
  /// What the operator takes, or for a list its elements. Null: anything.
  c10::TypePtr type{};

  static Operand value(Slot slot) { return {.kind = Kind::kValue, .slot = slot}; }
  /// Empty unless it is a constant real number, which an operator may take as a tensor.
  std::optional<double> number() const;
  bool is_none() const { return kind == Kind::kConstant && constant.isNone(); }
};

/// One call of a module's `forward`.
struct ModuleCall {
  std::string path;
  /// As `plain_class_name` gives it.
  std::string class_name;
  /// Its place in the program's modules, or that of the nearest above it.
  std::size_t module = 0;
};

struct Node;

/// What is known of a value before the graph runs.
struct ValueInfo {
  bool is_tensor = false;
  /// A parameter, a buffer or a constant of the model.
  bool is_state = false;
  bool is_buffer = false;
  bool is_trained_parameter = false;
  bool is_frozen_parameter = false;
  c10::ScalarType dtype = c10::ScalarType::Undefined;
  /// -1 stands for one that is dynamic.
  std::vector<std::int64_t> sizes{};
};

struct Graph {
  /// By slot. The inputs come first.
  std::vector<ValueInfo> values;
  std::size_t inputs = 0;
  std::vector<Node> nodes;
  std::vector<Operand> outputs;

  Slot add_value(ValueInfo info);
};

struct Node {
  enum class Kind : std::uint8_t {
    kOperator,
    kArithmetic,
    /// Gives its operands.
    kIdentity,
    /// Copies its second operand into its first, unseen by autograd.
    kAssign,
    /// `linear_cross_entropy`: input, weight, bias, labels, reduction, ignored label, smoothing.
    kFusedLoss,
    /// Transformers' `grouped_mm_fallback`: rows, a matrix for each group, and where each ends.
    kGroupedProduct,
    /// The rest run their graph on their operands.
    kCall,
    /// With activation checkpointing, if that is on.
    kBlock,
    /// After one operand: whether gradients are on.
    kGradMode,
    /// After two: the type, and whether autocast is on.
    kAutocast,
    /// After one, which chooses the first graph or the second.
    kCond,
  };

  /// What it does while its module evaluates.
  enum class InEval : std::uint8_t { kRuns, kGivesFirstOperand, kIsRefused };

  Kind kind = Kind::kOperator;
  /// As in `aten::add.Tensor`.
  std::string name{};
  std::optional<c10::OperatorHandle> op{};
  Arithmetic arithmetic = nullptr;
  /// For an operator, all that its schema has.
  std::vector<Operand> operands{};
  /// Lists of results are spread out.
  std::vector<Slot> results{};
  std::vector<Graph> graphs{};
  /// Places in the program's calls, from the outermost. Empty: the export added the node.
  std::vector<std::size_t> calls{};
  InEval in_eval = InEval::kRuns;
  /// The values that no later node reads.
  std::vector<Slot> last_uses{};

  /// Null if it is no operator with such an argument.
  Operand* operand(std::string_view argument);
  /// Whether it may change a tensor.
  bool writes() const;
  /// Its module, for a message.
  std::string place(const std::vector<ModuleCall>& all_calls) const;
};

/// Calls `visit(slot)` for each that the operands read. It may change them.
template <typename Operands, typename Visit>
void for_each_slot(Operands& operands, const Visit& visit) {
  for (auto& operand : operands) {
    if (operand.kind == Operand::Kind::kValue) visit(operand.slot);
    for_each_slot(operand.elements, visit);
  }
}

/// Calls `visit(graph)` for the graphs in it, and then for itself.
template <typename Visit>
void for_each_graph(Graph& graph, const Visit& visit) {
  for (Node& node : graph.nodes) {
    for (Graph& inner : node.graphs) for_each_graph(inner, visit);
  }
  visit(graph);
}

}  // namespace muster::core::graph
