#include "parallel/pipeline/balance.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <limits>
#include <span>

#include "base/fail.h"

namespace muster::pp {
namespace {

std::vector<double> costs_of(const std::vector<Layer>& layers) {
  const bool are_known = std::ranges::any_of(layers, [](const Layer& one) { return one.cost > 0; });
  std::vector<double> costs;
  costs.reserve(layers.size());
  for (const Layer& layer : layers) costs.push_back(are_known ? std::max(layer.cost, 0.0) : 1);
  return costs;
}

}  // namespace

int max_stages(const std::vector<Layer>& layers) {
  return static_cast<int>(
      std::ranges::count_if(costs_of(layers), [](double cost) { return cost > 0; }));
}

Cuts balanced_cuts(const std::vector<Layer>& layers, int stages) {
  // A later stage begins with a layer that costs something, so an activation stays with its layer.
  Cuts starts;
  std::vector<double> before = {0};
  const std::vector<double> costs = costs_of(layers);
  for (std::size_t i = 0; i < costs.size(); ++i) {
    if (costs[i] == 0) continue;
    starts.push_back(starts.empty() ? 0 : i);
    before.push_back(before.back() + costs[i]);
  }
  starts.push_back(layers.size());

  // Of the best way to make s + 1 stages of the first n: the dearest, the sum of the squares, and
  // where the last begins.
  using Way = std::tuple<double, double, std::size_t>;
  constexpr double kNone = std::numeric_limits<double>::infinity();
  std::vector best(stages, std::vector(starts.size(), Way{kNone, kNone, 0}));
  for (std::size_t end = 1; end < starts.size(); ++end) {
    best[0][end] = {before[end], before[end] * before[end], 0};
    for (int stage = 1; stage < stages; ++stage) {
      for (std::size_t first = 1; first < end; ++first) {
        const auto [dearest, squares, unused] = best[stage - 1][first];
        const double cost = before[end] - before[first];
        best[stage][end] =
            std::min(best[stage][end], {std::max(dearest, cost), squares + (cost * cost), first});
      }
    }
  }
  Cuts cuts(stages + 1, layers.size());
  std::size_t end = starts.size() - 1;
  for (int stage = stages - 1; stage >= 0; --stage) {
    end = std::get<2>(best[stage][end]);
    cuts[stage] = starts[end];
  }
  return cuts;
}

Cuts named_cuts(const std::vector<Layer>& layers, const std::vector<std::string>& names) {
  Cuts cuts = {0};
  for (const std::string& name : names) {
    const auto found =
        std::ranges::find(layers.begin() + static_cast<std::ptrdiff_t>(cuts.back()) + 1,
                          layers.end(), name, &Layer::name);
    if (found != layers.end()) {
      cuts.push_back(found - layers.begin());
      continue;
    }
    std::vector<std::string> later;
    for (const Layer& layer : std::span(layers).subspan(1)) later.push_back(layer.name);
    fail("cannot cut the pipeline at '{}'; name some of these, in their order: {}", name,
         fmt::join(later, ", "));
  }
  cuts.push_back(layers.size());
  return cuts;
}

}  // namespace muster::pp
