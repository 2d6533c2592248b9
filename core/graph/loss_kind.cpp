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

  /// As in `add` for `aten::add_.Tensor`, and for `_operator.add`.
  static std::string verb_of(const Node& node) {
    std::string name = node.op ? node.op->schema().name() : node.name;
    if (name.ends_with('_')) name.pop_back();
    return name.substr(name.find_last_of(":.") + 1);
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

}  // namespace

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
