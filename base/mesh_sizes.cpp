#include "base/mesh_sizes.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <map>

namespace muster {
namespace {

/// An axis that the user has left out stays out.
std::vector<int> sizes_to_try(int wanted, int ranks, int largest) {
  std::vector<int> sizes;
  for (int size = 1; size <= (wanted > 1 ? std::min(ranks, largest) : 1); ++size) {
    if (ranks % size == 0) sizes.push_back(size);
  }
  return sizes;
}

}  // namespace

std::string mesh_flags(const Settings& settings) {
  std::vector<std::string> flags;
  for (const auto& [axis, size] :
       {std::pair("pp", settings.pp_size), {"cp", settings.cp_size}, {"tp", settings.tp_size}}) {
    if (size > 1) flags.push_back(fmt::format("--{}-size {}", axis, size));
  }
  return fmt::to_string(fmt::join(flags, " "));
}

std::string meshes_that_fit(const Settings& settings, int ranks, int max_pp_size) {
  constexpr std::size_t kMaxShown = 4;
  const auto gap = [](int size, int wanted) { return std::abs(std::log2(1.0 * size / wanted)); };
  std::multimap<double, std::string> by_distance;
  Settings other;
  for (const int pp : sizes_to_try(settings.pp_size, ranks, max_pp_size)) {
    for (const int cp : sizes_to_try(settings.cp_size, ranks / pp, ranks)) {
      for (const int tp : sizes_to_try(settings.tp_size, ranks / pp / cp, ranks)) {
        std::tie(other.pp_size, other.cp_size, other.tp_size) = std::tuple(pp, cp, tp);
        by_distance.emplace(
            gap(pp, settings.pp_size) + gap(cp, settings.cp_size) + gap(tp, settings.tp_size),
            pp * cp * tp > 1 ? mesh_flags(other) : "data parallelism alone");
      }
    }
  }
  std::vector<std::string> nearest;
  for (const auto& [distance, flags] : by_distance) {
    if (nearest.size() < kMaxShown) nearest.push_back(flags);
  }
  return fmt::format("on {} rank{}, these fit: {}", ranks, ranks > 1 ? "s" : "",
                     fmt::join(nearest, "; "));
}

}  // namespace muster
