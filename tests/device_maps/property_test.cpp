// On random models and budgets, a plan is complete and keeps the budgets, or its refusal leads to
// one.

#include <fmt/format.h>

#include <random>
#include <regex>

#include "tests/device_maps/models.h"

namespace muster::test {
namespace {

/// One name of a tensor.
struct Use {
  std::string path;
  /// The outermost block around it, else its module if that has no children, else itself.
  std::string layer;
  std::size_t tensor = 0;
  bool is_buffer = false;
};

/// A model, and a record of what is in it that owes nothing to the planner.
class RandomModel {
 public:
  RandomModel(unsigned seed, bool has_whole_blocks)
      : random_(seed), has_whole_blocks_(has_whole_blocks), module_(make("", "", 0)) {}

  const ModulePtr& module() const { return module_; }
  bool has_blocks() const { return has_blocks_; }
  std::uint64_t below(std::uint64_t limit) { return random_() % limit; }

  std::uint64_t bytes() const {
    std::uint64_t sum = 0;
    for (const at::Tensor& tensor : tensors_) sum += tensor.nbytes();
    return sum;
  }

  /// The most that each place holds while the model runs. Throws if the map is incomplete.
  MaxMemory peaks(const DeviceMap& map, bool offload_buffers) const {
    Place main;
    for (const auto& [key, place] : map) main = std::min(main, place);
    std::map<Place, std::set<std::size_t>> kept;
    std::map<std::string, std::map<std::size_t, Place>> fetched;
    for (const Use& use : uses_) {
      const Place place = place_of(use.path, map);
      const bool is_away = place.is_disk() || (place.is_cpu() && main.is_gpu());
      const bool stays = is_away && use.is_buffer && !offload_buffers;
      kept[stays ? main : place].insert(use.tensor);
      if (is_away && !stays) fetched[use.layer].emplace(use.tensor, place);
    }
    MaxMemory peaks;
    for (const auto& [layer, tensors] : fetched) {
      MaxMemory room;
      for (const auto& [tensor, place] : tensors) {
        if (kept[main].contains(tensor)) continue;
        room[main] += tensors_[tensor].nbytes();
        if (place.is_disk() && main.is_gpu()) room["cpu"] += tensors_[tensor].nbytes();
      }
      for (const auto& [place, size] : room) peaks[place] = std::max(peaks[place], size);
    }
    for (const auto& [place, tensors] : kept) {
      for (const std::size_t tensor : tensors) peaks[place] += tensors_[tensor].nbytes();
    }
    return peaks;
  }

 private:
  static Place place_of(std::string path, const DeviceMap& map) {
    while (!path.empty() && !map.contains(path)) {
      path.erase(path.find('.') == std::string::npos ? 0 : path.rfind('.'));
    }
    return map.at(path);
  }

  /// One parameter in eight is tied to an earlier one.
  at::Tensor use(const std::string& path, const std::string& layer, bool is_buffer) {
    std::size_t index = tensors_.size();
    if (!is_buffer && !uses_.empty() && below(8) == 0) {
      if (const Use& other = uses_[below(uses_.size())]; !other.is_buffer) index = other.tensor;
    }
    if (index == tensors_.size()) {
      tensors_.push_back(sized(4 * static_cast<std::int64_t>(1 + below(below(6) == 0 ? 400 : 40))));
    }
    uses_.push_back({path, layer.empty() ? path : layer, index, is_buffer});
    return tensors_[index];
  }

  ModulePtr make(const std::string& path, std::string layer, int depth) {
    const bool is_leaf = depth > 0 && below(3) < static_cast<std::uint64_t>(depth);
    const bool is_block = depth > 0 && !is_leaf && below(2) == 0;
    has_blocks_ |= is_block;
    if (layer.empty() && (is_leaf || (is_block && has_whole_blocks_))) layer = path;
    const std::string prefix = path.empty() ? "" : path + ".";
    const ModulePtr module = module_of(is_block ? "Block" : "Part");
    if (is_leaf ? below(8) > 0 : below(4) == 0) {
      module->register_parameter("weight", use(prefix + "weight", layer, false));
    }
    if (below(6) == 0) module->register_buffer("table", use(prefix + "table", layer, true));
    for (std::uint64_t left = is_leaf ? 0 : 1 + below(5); left > 0; --left) {
      const std::string name = std::to_string(left);
      module->register_module(name, make(prefix + name, layer, depth + 1));
    }
    return module;
  }

  std::mt19937 random_;
  bool has_whole_blocks_;
  bool has_blocks_ = false;
  std::vector<at::Tensor> tensors_;
  std::vector<Use> uses_;
  ModulePtr module_;
};

PlanOptions random_options(RandomModel& model) {
  PlanOptions options{.offload_buffers = model.below(2) == 0};
  const auto budget = [&] {
    return 1 + model.below(1 + (3 * model.bytes() >> (1 + model.below(3))));
  };
  options.max_memory["cpu"] = budget();
  for (auto gpus = static_cast<int>(model.below(4)); gpus > 0; --gpus) {
    options.max_memory[gpus - 1] = budget();
  }
  if (model.below(8) == 0) options.max_memory["disk"] = budget();
  return options;
}

/// Does as refusals say, until there is a plan. Returns how many there were.
int plan_with_remedies(const RandomModel& model, const char* choice, PlanOptions& options,
                       DeviceMap& map) {
  static const std::regex remedy(R"(at least ([\w:]+=\w+))");
  for (int refusals = 0;; ++refusals) {
    try {
      map = make_device_map(model.module(), choice, options);
      return refusals;
    } catch (const Error& error) {
      std::cmatch found;
      if (refusals == 3 || !std::regex_search(error.what(), found, remedy)) throw;
      const auto [place, bytes] = *parse_max_memory(found.str(1)).begin();
      EXPECT_GT(bytes, options.max_memory.at(place)) << error.what();
      options.max_memory[place] = bytes;
    }
  }
}

void check_plan(unsigned seed, std::map<std::string, int>& seen) {
  const bool names_blocks = seed % 3 == 0;
  RandomModel model(seed, names_blocks);
  PlanOptions options = random_options(model);
  if (seed % 3 != 2) options.no_split_classes.emplace();
  if (names_blocks && model.has_blocks()) options.no_split_classes = Names{"Block"};
  const char* choice = std::array{"sequential", "balanced", "balanced_low_0"}[model.below(3)];

  DeviceMap map;
  const bool must_fit =
      options.offload_buffers && std::ranges::any_of(options.max_memory, [&](const auto& entry) {
        return !entry.first.is_disk() && entry.second >= model.bytes();
      });
  const int refusals = plan_with_remedies(model, choice, options, map);
  EXPECT_FALSE(must_fit && refusals > 0) << "with seed " << seed;
  ++seen[refusals > 0 ? "refused" : "planned"];
  if (must_fit) ++seen["roomy"];
  for (const auto& [place, peak] : model.peaks(map, options.offload_buffers)) {
    ++seen[place.str()];
    if (place.is_disk() && !options.max_memory.contains(place)) continue;
    EXPECT_LE(peak, options.max_memory.at(place)) << "on " << place << " with seed " << seed;
  }
  const std::string table = describe_plan(model.module(), map, options);
  static const std::regex wrong(R"(-\d|TiB|Over budget)");
  EXPECT_FALSE(std::regex_search(table, wrong)) << table;
}

TEST(RandomPlans, AreCompleteAndWithinBudget) {
  std::map<std::string, int> seen;
  unsigned seed = 0;
  warnings_of([&] {
    for (; seed < 3000; ++seed) check_plan(seed, seen);
  });
  ASSERT_EQ(seed, 3000U);
  for (const char* kind : {"planned", "refused", "roomy", "cuda:0", "cuda:2", "cpu", "disk"}) {
    EXPECT_GT(seen[kind], 100) << kind;
  }
}

}  // namespace
}  // namespace muster::test
