#include "offload/plan/fitting.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <ranges>

#include "offload/plan/budgets.h"
#include "offload/plan/footprint.h"

namespace muster::offload {
namespace {

/// Layers that go to one place together.
struct Cluster {
  std::vector<const Part*> layers;
  std::uint64_t bytes = 0;
};

/// In the order of their first layers. A layer without weights joins its neighbour, so that it
/// never brings a device into the map by itself.
std::vector<Cluster> clusters_of(const Survey& survey, const ClassNames& whole) {
  const std::vector<const Part*> layers = layers_in(survey.root(), whole);
  std::vector<std::size_t> leaders(layers.size());
  std::iota(leaders.begin(), leaders.end(), 0);
  const auto leader_of = [&](std::size_t layer) {
    while (leaders[layer] != layer) layer = leaders[layer];
    return layer;
  };
  const auto join = [&](std::size_t one, std::size_t other) {
    const std::size_t left = leader_of(one);
    const std::size_t right = leader_of(other);
    leaders[std::max(left, right)] = std::min(left, right);
  };

  std::map<std::size_t, std::size_t> first_user;
  bool has_met_weights = false;
  for (std::size_t i = 0; i < layers.size(); ++i) {
    const bool has_weights = survey.bytes_in(*layers[i]) > 0;
    if (i > 0 && !(has_weights && has_met_weights)) join(i, i - 1);
    has_met_weights |= has_weights;
    walk(*layers[i], [&](const Part& part) {
      if (!part.tensor) return;
      join(i, first_user.emplace(survey.storage_of(*part.tensor), i).first->second);
    });
  }

  std::vector<Cluster> clusters(layers.size());
  for (std::size_t i = 0; i < layers.size(); ++i) {
    clusters[leader_of(i)].layers.push_back(layers[i]);
  }
  for (const auto& [storage, layer] : first_user) {
    clusters[leader_of(layer)].bytes += survey.storage_bytes(storage);
  }
  std::erase_if(clusters, [](const Cluster& cluster) { return cluster.layers.empty(); });
  return clusters;
}

DeviceMap fill_places(const std::vector<Cluster>& clusters, MaxMemory left) {
  left[Place::disk()] = 0;
  DeviceMap map;
  auto current = left.begin();
  for (const Cluster& cluster : clusters) {
    while (!current->first.is_disk() && cluster.bytes > current->second) ++current;
    if (!current->first.is_disk()) current->second -= cluster.bytes;
    for (const Part* layer : cluster.layers) map[layer->path] = current->first;
  }
  return map;
}

/// Whether those shares of some GPUs, filled in order, hold all.
bool hold_all(const std::vector<Cluster>& clusters, const MaxMemory& shares) {
  return std::ranges::none_of(fill_places(clusters, shares),
                              [](const auto& entry) { return entry.second.is_disk(); });
}

/// Lowers the shares of `capped` to the least common limit under which the GPUs still hold all.
void cap_shares(const std::vector<Cluster>& clusters, std::uint64_t model_bytes,
                std::span<const Place> capped, MaxMemory& shares) {
  const auto under = [&](std::uint64_t limit) {
    MaxMemory lowered = shares;
    for (const Place& gpu : capped) lowered[gpu] = std::min(lowered[gpu], limit);
    return lowered;
  };
  const auto is_too_low = [&](std::uint64_t limit) { return !hold_all(clusters, under(limit)); };
  const auto limits = std::views::iota(std::int64_t{0}, static_cast<std::int64_t>(model_bytes) + 1);
  shares = under(*std::ranges::partition_point(limits, is_too_low));
}

/// The entries strictly below a module.
std::ranges::subrange<DeviceMap::iterator> entries_below(DeviceMap& map, const Part& module) {
  if (module.path.empty()) return {map.begin(), map.end()};
  static_assert('.' + 1 == '/');
  return {map.lower_bound(module.path + "."), map.lower_bound(module.path + "/")};
}

/// Replaces the keys that are all of a module, and agree, by that module's.
void merge_keys(DeviceMap& map, const Part& part) {
  const auto below = entries_below(map, part);
  if (below.empty()) return;
  const Place place = below.begin()->second;
  if (std::ranges::all_of(below, [&](const auto& entry) { return entry.second == place; })) {
    map.erase(below.begin(), below.end());
    map[part.path] = place;
    return;
  }
  for (const Part& child : part.children()) merge_keys(map, child);
}

/// The bytes that are on no GPU, and those of them that are on the disk.
using Cost = std::pair<std::uint64_t, std::uint64_t>;
constexpr Cost kOverBudget{UINT64_MAX, UINT64_MAX};

Cost cost_of(const Footprint& footprint) {
  Cost cost;
  for (const auto& [place, load] : footprint.loads) {
    if (!place.is_gpu()) cost.first += load.weights;
    if (place.is_disk()) cost.second += load.weights;
  }
  return cost;
}

}  // namespace

MaxMemory balance(const Survey& survey, MaxMemory budgets, const ClassNames& whole, bool low_zero) {
  std::vector<Place> gpus;
  MaxMemory shares;
  for (const auto& [place, budget] : budgets) {
    if (!place.is_gpu() || budget == 0) continue;
    gpus.push_back(place);
    shares[place] = budget;
  }
  const std::vector<Cluster> clusters = clusters_of(survey, whole);
  const std::uint64_t model_bytes = survey.bytes_in(survey.root());
  if (gpus.size() < 2 || model_bytes == 0 || !hold_all(clusters, shares)) return budgets;
  const std::size_t spared = low_zero && gpus.front() == budgets.begin()->first ? 1 : 0;
  if (spared > 0) cap_shares(clusters, model_bytes, std::span(gpus).first(spared), shares);
  cap_shares(clusters, model_bytes, std::span(gpus).subspan(spared), shares);
  // The last takes what is left in any case.
  gpus.pop_back();
  for (const Place& gpu : gpus) budgets[gpu] = shares[gpu];
  return budgets;
}

DeviceMap fit_map(const Survey& survey, const MaxMemory& shares, const MaxMemory& budgets,
                  const ClassNames& whole, bool offload_buffers) {
  const std::vector<Cluster> clusters = clusters_of(survey, whole);
  if (clusters.empty()) return {{"", budgets.begin()->first}};
  auto opening = clusters.front().layers | std::views::take_while([&](const Part* layer) {
                   return survey.bytes_in(*layer) == 0;
                 });
  const auto settle = [&](std::optional<Place> opening_place) -> std::pair<Cost, DeviceMap> {
    // Each round takes something from a place and gives nothing back, so the rounds come to an end.
    for (MaxMemory left = shares;;) {
      DeviceMap map = fill_places(clusters, left);
      for (const Part* layer : opening) map[layer->path] = opening_place.value_or(map[layer->path]);
      merge_keys(map, survey.root());
      const Footprint footprint(survey, map, whole, offload_buffers);
      const std::vector<Place> overruns = footprint.overruns(budgets);
      if (overruns.empty()) return {cost_of(footprint), map};
      const Place& place = overruns.front();
      const Load& load = footprint.loads.at(place);
      if (place.is_disk() || load.weights == 0) return {kOverBudget, map};
      left[place] = load.weights - std::min(load.weights, load.total() - budget_of(budgets, place));
    }
  };
  auto best = settle(std::nullopt);
  // With only the layers before the first weights, a GPU becomes the main device, and its whole
  // budget is room for offloaded layers.
  for (const Place& place : budgets | std::views::keys) {
    if (!place.is_gpu() || opening.empty() || best.first == Cost{}) break;
    if (auto other = settle(place); other.first < best.first) best = std::move(other);
  }
  return best.second;
}

}  // namespace muster::offload
