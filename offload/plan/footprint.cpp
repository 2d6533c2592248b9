#include "offload/plan/footprint.h"

#include <fmt/ranges.h>

#include <utility>

#include "base/text.h"
#include "offload/plan/budgets.h"
#include "offload/plan/places.h"

namespace muster::offload {

Footprint::Footprint(const Survey& survey, const DeviceMap& map, const ClassNames& whole,
                     bool offload_buffers)
    : main(main_place(map)) {
  const auto is_offloaded = [&](const Place& place) { return !place.is_gpu() && place != main; };
  const auto for_each_storage = [&](const Part& part, const auto& visit) {
    walk(part, [&](const Part& inner) {
      const auto* entry = inner.tensor ? entry_for(map, inner.path) : nullptr;
      if (entry == nullptr) return;
      const bool stays = is_offloaded(entry->second) && !offload_buffers &&
                         !survey.named_tensors().tensors[*inner.tensor].is_parameter;
      visit(survey.storage_of(*inner.tensor), entry->second, stays);
    });
  };

  std::set<std::pair<std::size_t, Place>> held;
  const auto hold = [&](std::size_t storage, const Place& place) {
    return held.emplace(storage, place).second ? survey.storage_bytes(storage) : 0;
  };
  for_each_storage(survey.root(), [&](std::size_t storage, const Place& place, bool stays) {
    if (!stays) loads[place].weights += hold(storage, place);
  });
  for_each_storage(survey.root(), [&](std::size_t storage, const Place& /*place*/, bool stays) {
    if (stays) loads[main].buffers += hold(storage, main);
  });

  for (const Part* layer : layers_in(survey.root(), whole)) {
    std::map<Place, std::uint64_t> passing;
    std::set<std::size_t> seen;
    for_each_storage(*layer, [&](std::size_t storage, const Place& place, bool /*stays*/) {
      if (!is_offloaded(place) || held.contains({storage, main})) return;
      if (!seen.insert(storage).second) return;
      passing[main] += survey.storage_bytes(storage);
      if (place.is_disk() && main.is_gpu()) passing[Place()] += survey.storage_bytes(storage);
    });
    for (const auto& [place, bytes] : passing) {
      Load& load = loads[place];
      if (bytes <= load.room) continue;
      load.room = bytes;
      load.largest_layer = layer;
    }
  }
}

std::vector<Place> Footprint::overruns(const MaxMemory& budgets) const {
  std::vector<Place> places;
  for (const auto& [place, load] : loads) {
    const std::uint64_t budget = budget_of(budgets, place);
    const bool only_passes = place.is_cpu() && budget == 0 && load.total() == load.room &&
                             (main.is_gpu() || !budgets.contains(place));
    if (load.total() > budget && !only_passes) places.push_back(place);
  }
  return places;
}

std::string Footprint::explain_overrun(const Place& place, const MaxMemory& budgets) const {
  const Load& load = loads.at(place);
  std::vector<std::string> items;
  if (load.weights > 0) items.push_back(size_text(load.weights) + " of weights");
  if (load.buffers > 0) {
    items.push_back(size_text(load.buffers) + " for the buffers of offloaded modules");
  }
  if (load.room > 0) {
    items.push_back(fmt::format("{} for the largest offloaded layer, '{}'", size_text(load.room),
                                load.largest_layer->path));
  }
  const std::uint64_t budget = budget_of(budgets, place);
  return fmt::format("{} needs {} ({}), which is {} over its budget of {}", place.str(),
                     size_text(load.total()), fmt::join(items, "; "),
                     size_text(load.total() - budget), size_text(budget));
}

}  // namespace muster::offload
