#include <fmt/ranges.h>
#include <muster/device_map.h>

#include <algorithm>
#include <filesystem>
#include <utility>

#include "base/fail.h"
#include "base/text.h"
#include "core/text.h"
#include "offload/plan/blocks.h"
#include "offload/plan/budgets.h"
#include "offload/plan/fitting.h"
#include "offload/plan/footprint.h"
#include "offload/plan/map_file.h"
#include "offload/plan/places.h"

namespace muster::offload {
namespace {

enum class Spread : std::uint8_t { kSequential, kBalanced, kLowZero };

class MapPlanner {
 public:
  MapPlanner(ModuleRef model, const PlanOptions& options, Spread spread)
      : options_(options),
        spread_(spread),
        survey_(model, options.dtype),
        whole_(whole_classes(survey_, options)),
        budgets_(budgets_for(options)) {}

  MaxMemory shares() const {
    if (spread_ == Spread::kSequential) return budgets_;
    MaxMemory shares = balance(survey_, budgets_, whole_, spread_ == Spread::kLowZero);
    const auto is_usable = [](const auto& entry) {
      return entry.first.is_gpu() && entry.second > 0;
    };
    if (options_.max_memory.empty() && std::ranges::count_if(budgets_, is_usable) == 1) {
      shares[first_gpu()] = shares[first_gpu()] / 10 * 9;  // The rest is left for activations.
    }
    return shares;
  }

  DeviceMap plan() && {
    std::optional<DeviceMap> map = attempt(options_.offload_buffers);
    if (!map && !options_.no_split_classes && !whole_.empty()) {
      // Nobody asked for whole blocks, and a split one runs correctly too.
      const ClassNames blocks = std::exchange(whole_, {});
      map = attempt(options_.offload_buffers);
      if (map) {
        core::warn(fmt::format("the budgets have no room for a whole {}, so the plan splits them",
                               fmt::join(blocks, " or ")));
      }
    }
    if (!map) refuse();
    const Place first = first_gpu();
    if (first.is_gpu() && !main_place(*map).is_gpu()) {
      core::warn(fmt::format(
          "the plan uses no GPU: {} on {} does not hold the model's first layer together with "
          "room for the largest one",
          size_text(budgets_.at(first)), first.str()));
    }
    return *map;
  }

 private:
  /// The CPU if there is none with a budget.
  Place first_gpu() const {
    const auto found = std::ranges::find_if(
        budgets_, [](const auto& entry) { return entry.first.is_gpu() && entry.second > 0; });
    return found == budgets_.end() ? Place() : found->first;
  }

  bool fits(const DeviceMap& map, bool offload_buffers) const {
    return Footprint(survey_, map, whole_, offload_buffers).overruns(budgets_).empty();
  }

  std::optional<DeviceMap> attempt(bool offload_buffers) const {
    DeviceMap map = fit_map(survey_, shares(), budgets_, whole_, offload_buffers);
    if (main_place(map).is_gpu() && fits(map, offload_buffers)) return map;
    map = closest(offload_buffers);
    if (fits(map, offload_buffers)) return map;
    return std::nullopt;
  }

  /// With the whole of each budget. To run on the CPU because buffers fill the GPUs might keep the
  /// budgets, but is not what the user meant.
  DeviceMap closest(bool offload_buffers) const {
    DeviceMap map = fit_map(survey_, budgets_, budgets_, whole_, offload_buffers);
    if (offload_buffers || main_place(map).is_gpu()) return map;
    DeviceMap with_room = closest(/*offload_buffers=*/true);
    return main_place(with_room).is_gpu() ? with_room : map;
  }

  [[noreturn]] void refuse() const {
    const DeviceMap map = closest(options_.offload_buffers);
    const Footprint footprint(survey_, map, whole_, options_.offload_buffers);
    const Place place = footprint.overruns(budgets_).at(0);
    const Load& load = footprint.loads.at(place);

    std::string remedy = fmt::format("Give max_memory (--max-memory) at least {}={}", place.str(),
                                     size_argument(load.total()));
    if (place.is_disk()) remedy += ", or more in another place";
    if (!options_.offload_buffers && attempt(true)) {
      remedy += ", or set offload_buffers (--offload-buffers)";
    }
    if (load.largest_layer != nullptr && load.largest_layer->child_count > 0) {
      remedy += fmt::format(", or take {} out of no_split_classes", load.largest_layer->class_name);
    }
    fail("no device map fits the budgets: {}. {}", footprint.explain_overrun(place, budgets_),
         remedy);
  }

  const PlanOptions& options_;
  Spread spread_;
  Survey survey_;
  ClassNames whole_;
  MaxMemory budgets_;
};

const std::map<std::string, Spread>& named_maps() {
  static const std::map<std::string, Spread> maps = {{"auto", Spread::kBalanced},
                                                     {"balanced", Spread::kBalanced},
                                                     {"balanced_low_0", Spread::kLowZero},
                                                     {"sequential", Spread::kSequential}};
  return maps;
}

/// A place's name wins over a file's.
DeviceMap given_map(std::string_view choice) {
  try {
    return {{"", Place(choice)}};
  } catch (const Error&) {
    const std::string word = lower_snake(trimmed(choice));
    const std::filesystem::path file = with_home(choice);
    std::error_code unreadable;
    if (word.ends_with(".json") || std::filesystem::exists(file, unreadable)) {
      return read_device_map(file);
    }
    std::vector<std::string> names = {"cpu", "disk", "cuda"};
    for (const auto& [name, spread] : named_maps()) names.push_back(name);
    const Likeness likeness = nearest(word, names);
    fail(
        "the device map is '{:.200}'{}; expected auto, balanced, balanced_low_0, sequential, cpu, "
        "disk, a GPU such as 0 or cuda:0, or a JSON file",
        choice, likeness.edits <= 2 ? fmt::format(" (the nearest is '{}')", likeness.name) : "");
  }
}

}  // namespace
}  // namespace muster::offload

namespace muster {

DeviceMap infer_auto_device_map(ModuleRef model, const PlanOptions& options) {
  return offload::MapPlanner(model, options, offload::Spread::kSequential).plan();
}

MaxMemory get_balanced_memory(ModuleRef model, const PlanOptions& options, bool low_zero) {
  using enum offload::Spread;
  return offload::MapPlanner(model, options, low_zero ? kLowZero : kBalanced).shares();
}

DeviceMap make_device_map(ModuleRef model, std::string_view choice, const PlanOptions& options) {
  const auto named = offload::named_maps().find(lower_snake(trimmed(choice)));
  if (named != offload::named_maps().end()) {
    return offload::MapPlanner(model, options, named->second).plan();
  }
  DeviceMap map = offload::given_map(choice);
  const offload::Survey survey(model, options.dtype);
  offload::check_map(survey.tree(), survey.named_tensors(), map);
  const offload::Footprint footprint(
      survey, map, offload::classes_under(survey, map, options, options.max_memory),
      options.offload_buffers);
  if (options.max_memory.empty()) return map;
  for (const Place& place : footprint.overruns(options.max_memory)) {
    core::warn(fmt::format("the device map is used as it is, though {}",
                           footprint.explain_overrun(place, options.max_memory)));
  }
  return map;
}

}  // namespace muster
