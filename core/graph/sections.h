#pragma once

#include "core/graph/graph.h"

// A graph in parts that can run on different ranks.
namespace muster::core::graph {

struct Section {
  /// The path of its module.
  std::string name;
  /// Their places in the graph, in order.
  std::vector<std::size_t> nodes;
  /// The graph's inputs that it reads.
  std::vector<Slot> inputs{};
  /// What it reads of earlier sections' results, and which of those no later one does.
  std::vector<Slot> takes{};
  std::vector<Slot> finishes{};
  /// Its results that later ones read, or that are outputs.
  std::vector<Slot> gives{};
  /// The multiply-adds with its weights, for each index of the sizes that are dynamic.
  double cost = 0;
};

/// A new one begins wherever another module's parameters are used. Blocks stay whole.
std::vector<Section> cut_at_modules(const Graph& graph, const std::vector<ModuleCall>& calls);

/// The nodes that compute a value. Empty if that takes a parameter or a random draw.
std::optional<Section> section_for(const Graph& graph, Slot slot);

}  // namespace muster::core::graph
