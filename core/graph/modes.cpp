#include "core/graph/modes.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "base/fail.h"
#include "base/text.h"
#include "core/graph/operators.h"
#include "core/graph/passes.h"

namespace muster::core::graph {
namespace {

/// The argument that tells an operator whether it trains. Null if it has none, or if it is a norm
/// with no running statistics, which is told so in either mode.
Operand* mode_of(Node& node) {
  const Operand* mean = node.operand("running_mean");
  if (node.name.find("_norm") != std::string::npos && (mean == nullptr || mean->is_none())) {
    return nullptr;
  }
  for (const char* name : {"train", "training", "use_input_stats"}) {
    if (Operand* mode = node.operand(name); mode != nullptr && mode->constant.isBool()) return mode;
  }
  return nullptr;
}

bool is_frozen_norm(Node& node, const Graph& graph) {
  const Operand* weight =
      node.operand("running_mean") != nullptr ? node.operand("weight") : nullptr;
  return weight != nullptr && weight->kind == Operand::Kind::kValue &&
         graph.values[weight->slot].is_frozen_parameter && mode_of(node) != nullptr &&
         !mode_of(node)->constant.toBool();
}

/// By slot: whether a value is computed from frozen parameters, and from no others.
std::vector<bool> of_frozen_part(const Graph& graph) {
  std::vector<bool> is_frozen;
  std::vector<bool> is_trained;
  for (const ValueInfo& value : graph.values) {
    is_frozen.push_back(value.is_frozen_parameter);
    is_trained.push_back(value.is_trained_parameter);
  }
  for (const Node& node : graph.nodes) {
    bool reads_frozen = false;
    bool reads_trained = false;
    for_each_slot(node.operands, [&](Slot slot) {
      reads_frozen |= is_frozen[slot];
      reads_trained |= is_trained[slot];
    });
    for (const Slot slot : node.results) {
      if (slot == kNoSlot) continue;
      is_frozen[slot] = reads_frozen && !reads_trained;
      is_trained[slot] = reads_trained;
    }
  }
  return is_frozen;
}

bool drops_in_attention(Node& node) {
  const Operand* rate = node.operand("dropout_p");
  return rate != nullptr && rate->constant.isDouble() && rate->constant.toDouble() > 0;
}

bool draws(const Node& node) {
  // Attention and recurrent layers have that tag for their dropout.
  return node.op && node.op->hasTag(at::Tag::nondeterministic_seeded) &&
         std::ranges::none_of(node.op->schema().arguments(), [](const c10::Argument& argument) {
           return argument.name() == "dropout_p" || argument.name().starts_with("train");
         });
}

/// Whether it only multiplies by a random mask, and perhaps scales that to a mean of 1.
bool is_stochastic_depth(const Graph& graph) {
  static const std::vector<std::string> others = {"aten::*empty", "aten::rand", "aten::floor*",
                                                  "aten::sym_size"};
  double keep = 0;
  double scale = 1;
  int products = 0;
  for (const Node& node : graph.nodes) {
    if (!node.op) return false;
    const std::string& name = node.op->schema().name();
    if (matches_any(others, name)) continue;
    const std::optional<double> number =
        node.operands.size() > 1 ? node.operands[1].number() : std::nullopt;
    if (name.starts_with("aten::mul")) {
      scale *= number.value_or(1);
      products += number ? 0 : 1;
    } else if (number && name.starts_with("aten::div")) {
      scale /= *number;
    } else if (number && keep == 0 &&
               (name.starts_with("aten::bernoulli") || name.starts_with("aten::add"))) {
      keep = *number;
    } else {
      return false;
    }
  }
  return products == 1 && (scale == 1 || std::abs((scale * keep) - 1) < 1e-6);
}

Operand by_mode(c10::IValue training, c10::IValue evaluating) {
  return {.kind = Operand::Kind::kByMode,
          .elements = {{.constant = std::move(training)}, {.constant = std::move(evaluating)}}};
}

class Unbaker {
 public:
  Unbaker(const std::vector<ModuleCall>& calls, const std::map<std::size_t, Slot>& counters)
      : calls_(calls), counters_(counters) {}

  ExportedModes run(Graph& graph, bool keeps_noise) && {
    bool any_trains = false;
    bool any_evaluates = false;
    const bool has_trainable = std::ranges::any_of(graph.values, &ValueInfo::is_trained_parameter);
    for_each_graph(graph, [&](Graph& one) {
      const std::vector<bool> is_frozen = of_frozen_part(one);
      for (Node& node : one.nodes) {
        // In a model that trains, a frozen norm or backbone evaluates too.
        if (has_trainable && is_frozen_norm(node, one)) continue;
        const bool is_of_backbone = has_trainable && !node.results.empty() &&
                                    node.results[0] != kNoSlot && is_frozen[node.results[0]];
        const Operand* mode = mode_of(node);
        any_trains |= drops_in_attention(node) || (mode != nullptr && mode->constant.toBool()) ||
                      (draws(node) && is_in(node, kDroppers));
        any_evaluates |= mode != nullptr && !mode->constant.toBool() && !is_of_backbone;
      }
    });
    modes_.is_training = any_trains || !any_evaluates;
    count_batches(graph);
    for_each_graph(graph, [&](Graph& one) {
      for (Node& node : one.nodes) unbake(node, modes_.is_training && !keeps_noise);
      bypass_droppers(one);
    });
    return std::move(modes_);
  }

 private:
  using Patterns = std::vector<std::string>;

  /// Classes that pass their input on while they evaluate.
  inline static const Patterns kDroppers = {"*Drop*", "*StochasticDepth*"};
  /// Classes that give an operator their own mode.
  inline static const Patterns kSwitches = {
      "*Dropout*", "*BatchNorm*", "InstanceNorm*", "RReLU", "RNN", "LSTM", "GRU"};

  bool is_in(const Node& node, const Patterns& classes) const {
    if (node.calls.empty()) return false;
    const std::string& name = calls_[node.calls.back()].class_name;
    return matches_any(classes, name) && name.find("Frozen") == std::string::npos;
  }

  /// A norm counts its batches only while it trains, and so only such an export has that node.
  void count_batches(Graph& graph) const {
    std::set<Slot> slots;
    for (const auto& [module, slot] : counters_) slots.insert(slot);
    for (Node& node : std::exchange(graph.nodes, {})) {
      if (node.writes() && !node.operands.empty() && slots.contains(node.operands[0].slot)) {
        node.in_eval = Node::InEval::kGivesFirstOperand;
      }
      const Operand* mode = node.name == "aten::batch_norm" ? mode_of(node) : nullptr;
      if (mode != nullptr && !mode->constant.toBool() && is_in(node, kSwitches)) {
        if (const auto counter = counters_.find(calls_[node.calls.back()].module);
            counter != counters_.end()) {
          Node& count = graph.nodes.emplace_back(operator_node(
              "aten::add_.Scalar", {Operand::value(counter->second), {.constant = 1}}));
          count.calls = node.calls;
          count.in_eval = Node::InEval::kGivesFirstOperand;
        }
      }
      graph.nodes.push_back(std::move(node));
    }
  }

  void unbake(Node& node, bool may_draw_only_in_training) {
    if (drops_in_attention(node)) {
      Operand& rate = *node.operand("dropout_p");
      rate = by_mode(rate.constant, 0.0);
    }
    // The graph does not say what the model would compute in place of such a draw.
    if (draws(node) && may_draw_only_in_training) node.in_eval = Node::InEval::kIsRefused;
    Operand* mode = mode_of(node);
    if (mode == nullptr) return;
    if (!mode->constant.toBool()) {
      const bool is_stock = is_in(node, kSwitches);
      // Outside those classes it may be off for good, as a frozen batch norm is.
      if (!is_stock && (modes_.is_training || node.operand("running_mean") != nullptr)) return;
      if (modes_.is_training) modes_.exceptions.push_back(calls_[node.calls.back()].module);
    }
    *mode = by_mode(true, false);
  }

  /// Stochastic depth is written with plain draws.
  void bypass_droppers(Graph& graph) const {
    std::set<std::size_t> droppers;
    for (const Node& node : graph.nodes) {
      if (draws(node) && is_in(node, kDroppers)) droppers.insert(node.calls.back());
    }
    if (droppers.empty()) return;
    outline_calls(graph, Node::Kind::kCall,
                  [&](std::size_t call) { return droppers.contains(call); });
    for (Node& node : graph.nodes) {
      if (node.kind != Node::Kind::kCall || node.results.size() != 1) continue;
      const Graph& inner = node.graphs.front();
      const auto inputs = std::span(inner.values).first(inner.inputs);
      if (std::ranges::count_if(inputs, &ValueInfo::is_tensor) == 1 && is_stochastic_depth(inner)) {
        node.in_eval = Node::InEval::kGivesFirstOperand;
      }
    }
  }

  const std::vector<ModuleCall>& calls_;
  const std::map<std::size_t, Slot>& counters_;
  ExportedModes modes_;
};

}  // namespace

ExportedModes unbake_modes(Graph& graph, const std::vector<ModuleCall>& calls,
                           const std::map<std::size_t, Slot>& counters, bool keeps_noise) {
  return Unbaker(calls, counters).run(graph, keeps_noise);
}

void refuse_evaluation(const Node& node, const std::vector<ModuleCall>& calls) {
  fail(
      "{} draws random numbers with {}, and the export does not show whether it does so after "
      "eval() too; if not, export it again after model.eval(), and if so, set .keep_noise",
      node.place(calls), node.name);
}

void require_evaluable(const Graph& graph, const std::vector<ModuleCall>& calls) {
  for (const Node& node : graph.nodes) {
    if (node.in_eval == Node::InEval::kIsRefused) refuse_evaluation(node, calls);
    if (node.in_eval != Node::InEval::kRuns) continue;
    for (const Graph& inner : node.graphs) require_evaluable(inner, calls);
  }
}

void set_dropout(Graph& graph, double rate) {
  for_each_graph(graph, [&](Graph& one) {
    for (Node& node : one.nodes) {
      Operand* found = node.operand("train") != nullptr ? node.operand("p") : nullptr;
      if (found == nullptr) found = node.operand("dropout");
      if (found != nullptr) *found = {.constant = rate};
      // As a constant, a rate above 0 would say that the model was exported while it trained.
      if (Operand* attention = node.operand("dropout_p")) *attention = by_mode(rate, 0.0);
    }
  });
}

}  // namespace muster::core::graph
