#include "core/graph/loss_kind.h"

#include <ATen/core/Reduction.h>

#include <cmath>
#include <set>

#include "base/text.h"

namespace muster::core::graph {
namespace {

/// How a value depends on the rows of a batch.
enum class RowUse : std::uint8_t {
  kNone,
  /// It has a part for each.
  kEach,
  /// The same, divided by their number.
  kShares,
  /// Their number, or a multiple of it.
  kCount,
  kInverseCount,
  kSum,
  kMean,
  /// Such as a sum plus a mean, or the root of a sum.
  kMixed,
};
using RowUses = std::vector<RowUse>;

/// As in `add` for `aten::add_.Tensor`, and for `_operator.add`.
std::string verb_of(const Node& node) {
  std::string name = node.op ? node.op->schema().name() : node.name;
  if (name.ends_with('_')) name.pop_back();
  return name.substr(name.find_last_of(":.") + 1);
}

class RowUseFinder {
 public:
  /// `rows` is the first size of the model's inputs.
  explicit RowUseFinder(std::int64_t rows) : rows_(rows) {}

  /// Those of the outputs, from those of the inputs.
  RowUses follow(Graph& graph, RowUses uses) const {
    uses.resize(graph.values.size());
    for (Node& node : graph.nodes) {
      const RowUses given = uses_of(node.operands, uses);
      RowUses found(node.results.size());
      if (!node.graphs.empty()) {
        Graph& inner = node.graphs.front();
        const auto own = std::span(given).last(std::min(inner.inputs, given.size()));
        found = follow(inner, {own.begin(), own.end()});
      }
      for (std::size_t i = 0; i < std::min(found.size(), node.results.size()); ++i) {
        const Slot slot = node.results[i];
        if (slot == kNoSlot) continue;
        uses[slot] = node.graphs.empty() ? of_result(node, given, graph.values[slot]) : found[i];
      }
    }
    return uses_of(graph.outputs, uses);
  }

 private:
  using enum RowUse;

  static RowUses uses_of(const std::vector<Operand>& operands, const RowUses& by_slot) {
    RowUses uses;
    uses.reserve(operands.size());
    for (const Operand& operand : operands) {
      uses.push_back(operand.kind == Operand::Kind::kValue
                         ? by_slot[operand.slot]
                         : common_use(uses_of(operand.elements, by_slot)));
    }
    return uses;
  }

  static RowUse common_use(const RowUses& uses) {
    std::set<RowUse> kinds(uses.begin(), uses.end());
    kinds.erase(kNone);
    if (kinds.contains(kEach) || kinds.contains(kShares)) return *kinds.begin();
    // As the size of a view.
    if (kinds.size() > 1) kinds.erase(kCount);
    if (kinds.size() > 1) return kinds.contains(kSum) || kinds.contains(kMixed) ? kMixed : kMean;
    return kinds.empty() ? kNone : *kinds.begin();
  }

  static RowUse over_count(RowUse use) {
    switch (use) {
      case kNone:
        return kInverseCount;
      case kEach:
      case kShares:
        return kShares;
      default:
        return kMean;
    }
  }

  /// A fixed number of rows stands in the graph as a constant.
  bool is_count(const Operand& operand, RowUse use) const {
    const std::optional<double> number = operand.number();
    return use == kCount || use == kSum || use == kMixed ||
           (number && rows_ > 0 && std::fmod(*number, static_cast<double>(rows_)) == 0);
  }

  std::optional<RowUse> of_arithmetic(const std::string& verb, const Node& node,
                                      const RowUses& given) const {
    if (verb == "reciprocal" && is_count(node.operands[0], given[0])) return kInverseCount;
    if (given.size() < 2) return std::nullopt;
    if ((verb == "div" || verb == "truediv") && is_count(node.operands[1], given[1])) {
      return given[0] == kNone && given[1] == kNone ? kNone : over_count(given[0]);
    }
    const auto [low, high] = std::minmax(given[0], given[1]);
    if ((verb == "add" || verb == "sub" || verb == "rsub") && low == kNone && high == kSum) {
      return kMixed;
    }
    if (verb != "mul") return std::nullopt;
    if (low == kInverseCount || high == kInverseCount) {
      return over_count(low == kInverseCount ? high : low);
    }
    if (low == kCount && high == kMean) return kSum;
    if (low == kEach && high == kShares) return kShares;
    return low >= kCount && high == kSum ? std::optional(kMixed) : std::nullopt;
  }

  RowUse of_result(Node& node, const RowUses& given, const ValueInfo& result) const {
    static const std::vector<std::string> linear = {
        "add",    "sub",   "neg",     "mul",         "div",     "sum",   "mean",
        "to",     "alias", "clone",   "view",        "reshape", "stack", "*squeeze",
        "select", "where", "flatten", "masked_fill", "identity"};
    const RowUse use = common_use(given);
    if (use == kNone) return kNone;
    const std::string verb = verb_of(node);
    if (verb == "sym_size") return node.operands[1].number() == 0 ? kCount : kNone;
    if (verb == "sym_numel") return kCount;
    if (const std::optional<RowUse> found = of_arithmetic(verb, node, given)) return *found;
    const bool is_linear = matches_any(linear, verb);
    const bool has_rows = std::ranges::any_of(result.sizes, [&](std::int64_t size) {
      return size < 0 || (rows_ > 0 && size % rows_ == 0);
    });
    if (use == kCount) return has_rows ? kEach : kCount;
    if (use != kEach && use != kShares) return use == kSum && !is_linear ? kMixed : use;
    if (has_rows) return is_linear ? use : kEach;
    const Operand* reduction = node.operand("reduction");
    const bool adds = reduction != nullptr ? reduction->number() == at::Reduction::Sum
                                           : verb == "sum" && use == kEach;
    return adds ? kSum : kMean;
  }

  std::int64_t rows_;
};

/// Looks at how a graph's loss is put together.
class LossTerms {
 public:
  explicit LossTerms(Graph& graph)
      : producers_(graph.values.size()), has_data_(graph.values.size()), graph_(graph) {
    for (std::size_t slot = 0; slot < graph.inputs; ++slot) {
      has_data_[slot] = graph.values[slot].is_tensor && !graph.values[slot].is_state;
    }
    for (Node& node : graph.nodes) {
      bool reads_data = false;
      bool reads_flags = false;
      for_each_slot(node.operands, [&](Slot slot) {
        reads_data |= has_data_[slot];
        reads_flags |= graph.values[slot].dtype == at::kBool;
      });
      const std::string verb = verb_of(node);
      selects_ |= verb == "masked_select" || verb == "nonzero" || (verb == "index" && reads_flags);
      for (const Slot slot : node.results) {
        if (slot == kNoSlot) continue;
        producers_[slot] = &node;
        has_data_[slot] = reads_data && !verb.starts_with("sym_");
      }
    }
  }

  /// Whether it depends on the values of a batch, and not only on its sizes.
  bool has_data(const Operand& operand) const {
    return operand.kind == Operand::Kind::kValue && has_data_[operand.slot];
  }

  /// Whether it is linear in means that have equally many terms for each row. `is_over_size` says
  /// that sums will do.
  bool is_mean_over_rows(const Operand& operand, bool is_over_size = false) const {
    static const std::vector<std::string> linear = {
        "add", "sub", "neg", "to", "alias", "clone", "view", "reshape", "*squeeze", "identity"};
    if (!has_data(operand)) return true;
    Node* node = producers_[operand.slot];
    if (node == nullptr || !node->graphs.empty()) return false;
    const std::string verb = verb_of(*node);
    const std::vector<Operand>& operands = node->operands;
    const auto is_term = [&](const Operand& each) { return is_mean_over_rows(each, is_over_size); };
    if (matches_any(linear, verb)) return std::ranges::all_of(operands, is_term);
    if (verb == "mul") {
      return !(has_data(operands[0]) && has_data(operands[1])) &&
             std::ranges::all_of(operands, is_term);
    }
    if (verb == "div") {
      return !has_data(operands[1]) &&
             is_mean_over_rows(operands[0], is_over_size || !operands[1].number());
    }
    if (selects_ || operands[0].kind != Operand::Kind::kValue ||
        std::ranges::count(graph_.values[operands[0].slot].sizes, -1) == 0) {
      return false;
    }
    const Operand* reduction = node->operand("reduction");
    const bool adds =
        reduction != nullptr ? reduction->number() == at::Reduction::Sum : verb == "sum";
    if (adds) return is_over_size;
    const Operand* target = node->operand("target");
    const bool skips_labels = node->operand("ignore_index") != nullptr &&
                              target->kind == Operand::Kind::kValue &&
                              graph_.values[target->slot].dtype == at::kLong;
    return !skips_labels && (reduction != nullptr || verb == "mean");
  }

 private:
  std::vector<Node*> producers_;
  std::vector<bool> has_data_;
  const Graph& graph_;
  /// Whether some tensor's size depends on the data.
  bool selects_ = false;
};

}  // namespace

std::string why_indivisible(Graph& graph, bool is_sum) {
  const LossTerms terms(graph);
  if (graph.outputs.size() > 1) {
    return terms.has_data(graph.outputs[1]) ? "" : "its loss compares the rows with each other";
  }
  const Operand& first = graph.outputs.front();
  // Such a model is only run forward.
  const bool has_rows = std::ranges::count(graph.values[first.slot].sizes, -1) > 0;
  if (is_sum || has_rows || terms.is_mean_over_rows(first)) return {};
  return "its loss is neither one plain cross-entropy nor a sum or a mean over the rows";
}

std::optional<bool> is_sum_over_rows(Graph& graph) {
  RowUses inputs;
  std::optional<std::int64_t> rows;
  for (const ValueInfo& input : std::span(graph.values).first(graph.inputs)) {
    const bool has_rows = !input.is_state && !input.sizes.empty();
    if (has_rows && !rows) rows = input.sizes.front();
    inputs.push_back(has_rows ? RowUse::kEach : RowUse::kNone);
  }
  const RowUse use = RowUseFinder(rows.value_or(-1)).follow(graph, std::move(inputs)).front();
  return use == RowUse::kMixed ? std::nullopt : std::optional(use == RowUse::kSum);
}

}  // namespace muster::core::graph
