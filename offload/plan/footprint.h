#pragma once

#include <map>

#include "offload/plan/survey.h"

// Note [What a budget covers]
// A place holds the tensors that the map gives it, a tied one once. Offloaded modules run on the
// main device, so that also holds their buffers, unless those are offloaded too, and needs room for
// the largest of their layers. Layers pass from the disk to a GPU through the CPU, which needs room
// for the largest of those. A CPU with no budget holds nothing, but layers may still pass through.
namespace muster::offload {

struct Load {
  /// What the map puts here.
  std::uint64_t weights = 0;
  /// Those of offloaded modules that stay here.
  std::uint64_t buffers = 0;
  /// For `largest_layer`, while it runs here or passes through.
  std::uint64_t room = 0;
  const Part* largest_layer = nullptr;

  std::uint64_t total() const { return weights + buffers + room; }
};

/// The memory that a model takes under a map. See Note [What a budget covers].
struct Footprint {
  Place main;
  std::map<Place, Load> loads;

  /// Tensors that the map does not cover are left out.
  Footprint(const Survey& survey, const DeviceMap& map, const ClassNames& whole,
            bool offload_buffers);

  /// The places that are over their budgets, in order.
  std::vector<Place> overruns(const MaxMemory& budgets) const;
  /// What the place needs, for what, and by how much that is over its budget.
  std::string explain_overrun(const Place& place, const MaxMemory& budgets) const;
};

}  // namespace muster::offload
