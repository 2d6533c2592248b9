#include "core/graph/sections.h"

#include <ranges>
#include <set>

namespace muster::core::graph {
namespace {

bool is_parameter(const ValueInfo& value) {
  return value.is_trained_parameter || value.is_frozen_parameter;
}

std::set<Slot> slots_read_by(const Node& node) {
  std::set<Slot> slots;
  for_each_slot(node.operands, [&](Slot slot) { slots.insert(slot); });
  return slots;
}

double static_elements(std::span<const std::int64_t> sizes) {
  double count = 1;
  for (const std::int64_t size : sizes) {
    count *= static_cast<double>(std::max<std::int64_t>(size, 1));
  }
  return count;
}

double cost_of(const Graph& graph, const Node& node) {
  double cost = 0;
  for (const Graph& inner : node.graphs) {
    for (const Node& each : inner.nodes) cost += cost_of(inner, each);
  }
  if (!node.graphs.empty() || node.name.starts_with("aten::embedding")) return cost;
  double rows = 1;
  for (const Slot slot : slots_read_by(node)) {
    const ValueInfo& value = graph.values[slot];
    if (value.sizes.size() < 2) continue;
    if (is_parameter(value)) {
      cost += static_elements(value.sizes);
    } else if (value.is_tensor && at::isFloatingType(value.dtype)) {
      rows = static_elements(std::span(value.sizes).first(value.sizes.size() - 1));
    }
  }
  if (node.name.starts_with("aten::conv") && !node.results.empty() && node.results[0] != kNoSlot) {
    std::vector<std::int64_t> sizes = graph.values[node.results[0]].sizes;
    if (sizes.size() > 1) sizes[1] = 1;
    rows = static_elements(sizes);
  }
  return cost * rows;
}

bool takes_random_draw(const Node& node) {
  return (node.op && node.op->hasTag(at::Tag::nondeterministic_seeded)) ||
         std::ranges::any_of(node.graphs, [](const Graph& inner) {
           return std::ranges::any_of(inner.nodes, takes_random_draw);
         });
}

/// Fills in what each reads and gives.
void connect(const Graph& graph, std::span<Section> sections) {
  std::set<Slot> needed;
  for_each_slot(graph.outputs, [&](Slot slot) { needed.insert(slot); });
  for (Section& section : std::views::reverse(sections)) {
    std::set<Slot> made;
    std::set<Slot> read;
    for (const std::size_t place : section.nodes) {
      read.merge(slots_read_by(graph.nodes[place]));
      made.insert(graph.nodes[place].results.begin(), graph.nodes[place].results.end());
    }
    std::ranges::set_intersection(made, needed, std::back_inserter(section.gives));
    for (const Slot slot : read) {
      if (made.contains(slot)) continue;
      const bool is_input = std::cmp_less(slot, graph.inputs);
      (is_input ? section.inputs : section.takes).push_back(slot);
      if (!is_input && needed.insert(slot).second) section.finishes.push_back(slot);
    }
  }
}

}  // namespace

std::vector<Section> cut_at_modules(const Graph& graph, const std::vector<ModuleCall>& calls) {
  std::vector<Section> sections(1);
  bool is_named = false;
  for (std::size_t place = 0; place < graph.nodes.size(); ++place) {
    const Node& node = graph.nodes[place];
    if (std::ranges::any_of(slots_read_by(node),
                            [&](Slot slot) { return is_parameter(graph.values[slot]); })) {
      std::string path = node.calls.empty() ? "" : calls[node.calls.back()].path;
      if (path.empty()) path = node.kind == Node::Kind::kFusedLoss ? "loss" : "model";
      if (std::exchange(is_named, true) && path != sections.back().name) sections.emplace_back();
      sections.back().name = path;
    }
    sections.back().nodes.push_back(place);
    sections.back().cost += cost_of(graph, node);
  }
  connect(graph, sections);
  return sections;
}

std::optional<Section> section_for(const Graph& graph, Slot slot) {
  std::vector<bool> is_out_of_reach(graph.values.size());
  for (std::size_t i = 0; i < graph.inputs; ++i) is_out_of_reach[i] = is_parameter(graph.values[i]);
  std::vector<std::size_t> in_reach;
  for (std::size_t place = 0; place < graph.nodes.size(); ++place) {
    const Node& node = graph.nodes[place];
    const bool is_out =
        takes_random_draw(node) || std::ranges::any_of(slots_read_by(node), [&](Slot read) -> bool {
          return is_out_of_reach[read] || (node.writes() && graph.values[read].is_state);
        });
    if (!is_out) in_reach.push_back(place);
    for (const Slot result : node.results) {
      if (result != kNoSlot) is_out_of_reach[result] = is_out;
    }
  }
  if (is_out_of_reach[slot]) return std::nullopt;

  // What a node changes in place may be a view of anything before it.
  Section section;
  std::set<Slot> needed = {slot};
  for (const std::size_t place : std::views::reverse(in_reach)) {
    const Node& node = graph.nodes[place];
    if (!node.writes() &&
        std::ranges::none_of(node.results, [&](Slot one) { return needed.contains(one); })) {
      continue;
    }
    needed.merge(slots_read_by(node));
    section.nodes.push_back(place);
  }
  std::ranges::reverse(section.nodes);
  connect(graph, {&section, 1});
  return section;
}

}  // namespace muster::core::graph
