#include "offload/plan/accelerate_rules.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <map>
#include <ranges>

#include "offload/plan/places.h"

namespace muster::offload {
namespace {

/// Sizes as Accelerate counts them, which may be fractions of a byte.
class NominalSizes {
 public:
  explicit NominalSizes(const Survey& survey) {
    for (const core::ModelTensor& entry : survey.named_tensors().tensors) {
      const at::Tensor& tensor = entry.tensor;
      std::size_t width = tensor.itemsize();
      if (survey.dtype() && !c10::isIntegralType(tensor.scalar_type(), /*includeBool=*/true)) {
        width = std::min(width, c10::elementSize(*survey.dtype()));
      }
      const double bytes = static_cast<double>(tensor.numel()) *
                           (tensor.scalar_type() == at::kBool ? 0.125 : static_cast<double>(width));
      for (const std::string& path : prefixes_of(entry.name())) {
        if (!has(path)) paths_.push_back(path);
        sizes_[path] += bytes;
      }
    }
  }

  bool has(const std::string& path) const { return sizes_.contains(path); }
  double of(const std::string& path) const { return has(path) ? sizes_.at(path) : 0; }
  /// Those that a tensor counts under, in the order in which they are first met.
  const std::vector<std::string>& paths() const { return paths_; }

 private:
  std::map<std::string, double> sizes_;
  std::vector<std::string> paths_;
};

/// Takes parts off the front of a queue, and gives each to the current place, splits it, or goes on
/// to the next place for good.
class Proposer {
 public:
  Proposer(const Survey& survey, const ClassNames& whole) : whole_(whole), sizes_(survey) {
    for (const core::ModelTensor& entry : survey.named_tensors().tensors) {
      if (!entry.is_parameter || entry.names.size() < 2) continue;
      std::ranges::sort(ties_.emplace_back(entry.names));
    }
    std::ranges::sort(ties_);
    for (const Part& part : survey.root().parts) queue_.push_back(&part);
    find_largest(/*with_tensors=*/true);
  }

  std::optional<DeviceMap> run(MaxMemory budgets) && {
    budgets[Place::disk()] = 0;
    auto current = budgets.begin();
    double used = 0;
    while (!queue_.empty()) {
      const Part& part = take_first();
      const auto& [place, budget] = *current;
      const bool keeps_room = current == budgets.begin() || place.is_cpu();
      const double capacity = static_cast<double>(budget) - (keeps_room ? largest_size_ : 0);
      const std::optional<Bundle> bundle = bundle_of(part);
      if (!bundle) return std::nullopt;

      if (place.is_disk() || used + bundle->size <= capacity) {
        used += bundle->size;
        map_[part.path] = place;
        for (const Part* holder : bundle->holders) {
          map_[holder->path] = place;
          std::erase(queue_, holder);
        }
        continue;
      }
      queue_.push_front(&part);
      if (const Part* victim = part_to_split(part, *bundle, capacity - used)) {
        split_up(*victim);
      } else {
        ++current;
        used = 0;
      }
    }
    return std::move(map_);
  }

 private:
  /// A part together with the waiting modules that hold parameters tied to its own.
  struct Bundle {
    double size = 0;
    std::vector<const Part*> holders;
  };

  const Part& take_first() {
    const Part& part = *queue_.front();
    queue_.pop_front();
    std::erase_if(largest_, [&](const Part* layer) { return is_within(layer->path, part.path); });
    if (largest_.empty()) find_largest();
    return part;
  }

  std::optional<Bundle> bundle_of(const Part& part) const {
    // Accelerate looks for the path anywhere in the name, so `1` is taken to hold `11.weight`.
    const auto is_inside = [prefix = part.path + "."](const std::string& name) {
      return (name + ".").find(prefix) != std::string::npos;
    };
    Bundle bundle{.size = sizes_.of(part.path)};
    for (const std::vector<std::string>& names : ties_) {
      if (std::ranges::none_of(names, is_inside)) continue;
      for (const std::string& name : names) {
        if (is_inside(name)) continue;
        const auto holder = std::ranges::find_if(queue_, [&](const Part* waiting) {
          return !waiting->tensor && is_within(name, waiting->path);
        });
        if (holder == queue_.end()) return std::nullopt;
        bundle.holders.push_back(*holder);
        bundle.size += sizes_.of((*holder)->path) - sizes_.of(name);
      }
    }
    return bundle;
  }

  const Part* part_to_split(const Part& part, const Bundle& bundle, double left) const {
    const double size = sizes_.of(part.path);
    for (const Part* holder : bundle.holders) {
      if (size <= left && !holder->is_layer(whole_)) return holder;
    }
    return size >= left && !part.is_layer(whole_) ? &part : nullptr;
  }

  /// The module's own buffers drop out here. `propose_map` finds them a place.
  void split_up(const Part& module) {
    auto position = queue_.erase(std::ranges::find(queue_, &module));
    for (std::size_t i = module.parameter_count + module.child_count; i-- > 0;) {
      position = queue_.insert(position, &module.parts[i]);
    }
    find_largest();
  }

  void find_largest(bool with_tensors = false) {
    largest_size_ = 0;
    largest_.clear();
    for (const Part* waiting : queue_) {
      for (const Part* layer : layers_in(*waiting, whole_)) {
        const double size = sizes_.of(layer->path);
        const bool counts = !layer->tensor || (with_tensors && layer == waiting);
        if (!counts || size < largest_size_) continue;
        if (size > largest_size_) largest_.clear();
        largest_size_ = size;
        largest_.push_back(layer);
      }
    }
  }

  const ClassNames& whole_;
  NominalSizes sizes_;
  std::vector<std::vector<std::string>> ties_;
  std::deque<const Part*> queue_;
  double largest_size_ = 0;
  /// The layers of that size. It is found anew once they have all been taken.
  std::vector<const Part*> largest_;
  DeviceMap map_;
};

/// The entries strictly below a module.
std::ranges::subrange<DeviceMap::iterator> entries_below(DeviceMap& map, const Part& module) {
  if (module.path.empty()) return {map.begin(), map.end()};
  static_assert('.' + 1 == '/');
  return {map.lower_bound(module.path + "."), map.lower_bound(module.path + "/")};
}

/// What a GPU gets beyond an equal share, so that the last is not left with all the remainders.
double slack_for(const Survey& survey, const NominalSizes& sizes, const ClassNames& whole) {
  std::map<std::string, const Part*> modules;
  walk(survey.root(), [&](const Part& part) {
    if (!part.tensor && !part.path.empty()) modules[part.path] = &part;
  });
  ClassNames seen;
  double largest_block = 0;
  double innermost_size = 0;
  int innermost_count = 0;
  for (const std::string& path : sizes.paths()) {
    if (!modules.contains(path)) continue;
    const Part& module = *modules.at(path);
    if (whole.contains(module.class_name) && seen.insert(module.class_name).second) {
      largest_block = std::max(largest_block, sizes.of(path));
    }
    if (std::ranges::none_of(module.children(),
                             [&](const Part& child) { return sizes.has(child.path); })) {
      innermost_size += sizes.of(path);
      ++innermost_count;
    }
  }
  const double mean = std::floor(innermost_size / std::max(innermost_count, 1));
  return std::floor(1.25 * std::max(largest_block, mean));
}

}  // namespace

std::optional<DeviceMap> propose_map(const Survey& survey, const MaxMemory& budgets,
                                     const ClassNames& whole) {
  std::optional<DeviceMap> map = Proposer(survey, whole).run(budgets);
  if (!map) return map;
  merge_keys(*map, survey.root());
  // A buffer that dropped out goes with the first of its module's other parts.
  walk(survey.root(), [&](const Part& module) {
    for (const Part& part : module.parts) {
      if (!part.tensor || entry_for(*map, part.path) != nullptr) continue;
      const Part* first = &module;
      while (!map->contains(first->path)) first = &first->parts.front();
      map->emplace(part.path, map->at(first->path));
    }
  });
  if (map->empty()) map->emplace("", budgets.begin()->first);
  return map;
}

MaxMemory balance(const Survey& survey, MaxMemory budgets, const ClassNames& whole, bool low_zero,
                  bool is_measured) {
  std::vector<Place> gpus;
  for (const auto& [place, budget] : budgets) {
    if (place.is_gpu() && budget > 0) gpus.push_back(place);
  }
  if (gpus.size() < 2) {
    // The rest is left for activations.
    if (is_measured && !gpus.empty()) budgets[gpus[0]] = budgets[gpus[0]] / 10 * 9;
    return budgets;
  }

  const NominalSizes sizes(survey);
  const auto spared = low_zero ? budgets.begin() : budgets.end();
  const auto sharers = static_cast<double>(gpus.size() - (low_zero ? 1 : 0));
  const auto share = static_cast<std::uint64_t>(std::floor(sizes.of("") / sharers) +
                                                slack_for(survey, sizes, whole));
  for (std::size_t i = 0; i + 1 < gpus.size(); ++i) {
    const auto entry = budgets.find(gpus[i]);
    if (entry != spared) entry->second = std::min(entry->second, share);
  }
  if (low_zero) {
    auto rest = static_cast<std::uint64_t>(std::ceil(sizes.of("")));
    auto other = spared;
    for (std::size_t i = 1; i < gpus.size(); ++i) rest -= std::min(rest, (++other)->second);
    spared->second = std::min(spared->second, rest);
  }
  return budgets;
}

void merge_keys(DeviceMap& map, const Part& part) {
  const auto below = entries_below(map, part);
  if (below.empty() || std::next(below.begin()) == below.end()) return;
  const Place place = below.begin()->second;
  if (std::ranges::all_of(below, [&](const auto& entry) { return entry.second == place; })) {
    map.erase(below.begin(), below.end());
    map[part.path] = place;
    return;
  }
  for (const Part& child : part.children()) merge_keys(map, child);
}

}  // namespace muster::offload
