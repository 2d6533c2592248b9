#include "core/graph/passes.h"

#include <algorithm>
#include <ranges>
#include <set>
#include <unordered_map>

namespace muster::core::graph {
namespace {

/// An assertion has no results. A draw moves the generator on, as it does in Python.
bool has_effect(const Node& node) {
  if (node.op && (node.results.empty() || node.op->hasTag(at::Tag::nondeterministic_seeded))) {
    return true;
  }
  return node.writes() || std::ranges::any_of(node.graphs, [](const Graph& inner) {
           return std::ranges::any_of(inner.nodes, has_effect);
         });
}

/// For each slot, the place of the last node that reads it. For an output, that after the last.
std::vector<std::size_t> last_readers(const Graph& graph) {
  std::vector<std::size_t> last(graph.values.size());
  for (std::size_t i = 0; i < graph.nodes.size(); ++i) {
    for_each_slot(graph.nodes[i].operands, [&](Slot slot) { last[slot] = i; });
  }
  for_each_slot(graph.outputs, [&](Slot slot) { last[slot] = graph.nodes.size(); });
  return last;
}

Node outlined(const Graph& graph, std::span<Node> nodes,
              const std::function<bool(Slot)>& is_read_later) {
  std::set<Slot> seen;
  std::vector<Slot> inputs;
  for (const Node& node : nodes) {
    for_each_slot(node.operands, [&](Slot slot) {
      if (seen.insert(slot).second) inputs.push_back(slot);
    });
    seen.insert(node.results.begin(), node.results.end());
  }
  std::ranges::stable_partition(inputs, [&](Slot slot) { return graph.values[slot].is_tensor; });

  Node call;
  Graph& inner = call.graphs.emplace_back();
  std::unordered_map<Slot, Slot> own;
  for (const Slot slot : inputs) {
    own[slot] = inner.add_value(graph.values[slot]);
    call.operands.push_back(Operand::value(slot));
  }
  inner.inputs = inputs.size();
  for (Node& node : nodes) {
    for_each_slot(node.operands, [&](Slot& slot) { slot = own.at(slot); });
    for (Slot& slot : node.results) {
      const Slot outer = std::exchange(slot, own[slot] = inner.add_value(graph.values[slot]));
      if (!is_read_later(outer)) continue;
      call.results.push_back(outer);
      inner.outputs.push_back(Operand::value(slot));
    }
    inner.nodes.push_back(std::move(node));
  }
  return call;
}

}  // namespace

std::vector<int> count_reads(const Graph& graph) {
  std::vector<int> reads(graph.values.size());
  const auto count = [&](Slot slot) { ++reads[slot]; };
  for (const Node& node : graph.nodes) for_each_slot(node.operands, count);
  for_each_slot(graph.outputs, count);
  return reads;
}

std::vector<bool> changed_inputs(const Graph& graph) {
  std::vector<bool> is_changed(graph.values.size());
  // Backwards, so that a view is known to be changed when the node that makes it comes.
  for (const Node& node : std::views::reverse(graph.nodes)) {
    const auto change = [&](const Operand& operand) {
      const std::span one(&operand, 1);
      for_each_slot(one, [&](Slot slot) { is_changed[slot] = true; });
    };
    for (const Graph& inner : node.graphs) {
      const std::vector<bool> within = changed_inputs(inner);
      const auto operands = std::span(node.operands).last(inner.inputs);
      for (std::size_t i = 0; i < inner.inputs; ++i) {
        if (within[i]) change(operands[i]);
      }
    }
    const bool has_changed_result =
        std::ranges::any_of(node.results, [&](Slot slot) -> bool { return is_changed[slot]; });
    for (std::size_t i = 0; node.op && i < node.operands.size(); ++i) {
      const c10::Argument& argument = node.op->schema().arguments().at(i);
      const c10::AliasInfo* alias = argument.alias_info();
      if ((alias != nullptr && (alias->isWrite() || has_changed_result)) ||
          argument.name().starts_with("running_")) {
        change(node.operands[i]);
      }
    }
  }
  is_changed.resize(graph.inputs);
  return is_changed;
}

void prune(Graph& graph) {
  std::vector<bool> is_needed(graph.values.size());
  const auto need = [&](Slot slot) { is_needed[slot] = true; };
  for_each_slot(graph.outputs, need);
  std::vector<Node> kept;
  for (Node& node : std::views::reverse(graph.nodes)) {
    if (std::ranges::none_of(node.results, [&](Slot slot) -> bool { return is_needed[slot]; }) &&
        !has_effect(node)) {
      continue;
    }
    for_each_slot(node.operands, need);
    kept.push_back(std::move(node));
  }
  std::ranges::reverse(kept);
  graph.nodes = std::move(kept);
}

void outline_calls(Graph& graph, Node::Kind kind, const std::function<bool(std::size_t)>& chosen) {
  const std::vector<std::size_t> last = last_readers(graph);
  std::vector<Node> nodes = std::exchange(graph.nodes, {});
  for (std::size_t first = 0, end = 1; first < nodes.size(); first = end++) {
    std::vector<std::size_t> calls = nodes[first].calls;
    const auto call = std::ranges::find_if(calls, chosen);
    if (call == calls.end()) {
      graph.nodes.push_back(std::move(nodes[first]));
      continue;
    }
    // The export adds nodes for sizes, which belong to no call.
    for (std::size_t i = end; i < nodes.size(); ++i) {
      if (std::ranges::count(nodes[i].calls, *call) > 0) {
        end = i + 1;
      } else if (!nodes[i].calls.empty()) {
        break;
      }
    }
    Node node = outlined(graph, std::span(nodes).subspan(first, end - first),
                         [&](Slot slot) { return last[slot] >= end; });
    node.kind = kind;
    node.name = "a module";
    node.calls.assign(calls.begin(), call + 1);
    graph.nodes.push_back(std::move(node));
  }
}

void find_last_uses(Graph& graph) {
  const std::vector<std::size_t> last = last_readers(graph);
  for (std::size_t i = 0; i < graph.nodes.size(); ++i) {
    Node& node = graph.nodes[i];
    for_each_slot(node.operands, [&](Slot slot) {
      if (last[slot] == i) node.last_uses.push_back(slot);
    });
    std::ranges::replace_if(node.results, [&](Slot slot) { return last[slot] <= i; }, kNoSlot);
  }
}

}  // namespace muster::core::graph
