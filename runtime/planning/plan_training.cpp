// The search: candidates in the order of their estimated time, until enough of them fit.

#include <fmt/ranges.h>
#include <linux/magic.h>
#include <sys/vfs.h>

#include <cmath>
#include <set>

#include "base/fail.h"
#include "base/planned_settings.h"
#include "base/table.h"
#include "base/text.h"
#include "runtime/planning/timing.h"
#include "runtime/step/training_settings.h"

namespace muster::planning {
namespace {

constexpr std::size_t kMaxPlans = 5;
/// Once a plan has been found, the next best get so many more traces.
constexpr int kTracesForOthers = 3;
/// A plan fits if it leaves room for this error, and on CPUs for its machine's copy of the code.
constexpr double kMargin = 1.08;
constexpr double kCodeBytes = 128 << 20;
/// Where no size of a step is given, twice the rows must gain this much.
constexpr double kGainForLargerStep = 1.02;

/// The bytes that are free there. 0 if the folder is itself in memory.
std::uint64_t disk_room(std::filesystem::path folder) {
  struct statfs disk{};
  folder = std::filesystem::absolute(folder);
  while (::statfs(folder.c_str(), &disk) != 0) {
    if (!folder.has_relative_path()) return 0;
    folder = folder.parent_path();
  }
  return disk.f_type == TMPFS_MAGIC || std::cmp_equal(disk.f_type, RAMFS_MAGIC)
             ? 0
             : disk.f_bavail * disk.f_bsize;
}

Settings settings_in(const TrainingPlanOptions& options) {
  Settings settings;
  for (const auto& [name, text] : options.settings) {
    const Setting* setting = find_setting(name);
    if (setting == nullptr) fail("there is no setting '{}'; muster config show lists them", name);
    setting->assign(settings, text, name);
  }
  settings.num_processes = settings.num_processes.value_or(1);
  for (const auto& [name, rows] : {std::pair("global_batch_size", options.global_batch_size),
                                   {"batch_size", options.batch_size}}) {
    if (rows && *rows < 1) fail("the {} is {}; it must be 1 or more", name, *rows);
  }
  if (!options.chooses) check_consistent(settings);
  return settings;
}

std::vector<std::string> flags_for(const Settings& settings) {
  std::vector<std::string> flags;
  for (const Setting& setting : setting_table()) {
    if (setting.is_default(settings)) continue;
    flags.push_back(setting.flag());
    if (!setting.codec.value_name.empty()) flags.push_back(setting.print(settings));
  }
  return flags;
}

class Search {
 public:
  Search(ModuleRef model, const TrainingStep& step, const TrainingPlanOptions& options)
      : step_(step), options_(options), given_(settings_in(options)), model_(model, step, given_) {}

  std::vector<TrainingPlan> run() {
    const std::vector<Ranked> ranked = rank_candidates();
    std::vector<TrainingPlan> plans;
    std::set<std::tuple<int, int, int, bool, int>> shown;
    double best = 0;
    int spare_traces = kTracesForOthers;
    for (const auto& [seconds, least, candidate] : ranked) {
      const Settings& settings = candidate.settings;
      const std::tuple kind(settings.pp_size, settings.cp_size, settings.tp_size,
                            settings.activation_checkpointing,
                            candidate.is_fsdp() ? 1 + static_cast<int>(settings.fsdp_sharding) : 0);
      if (shown.contains(kind) || !fits(candidate, least)) continue;
      if (!traces_.contains(key_of(candidate))) {
        // It takes no less than with the fewest rows.
        if (settings.cp_size == 1 && !fits(candidate, peak_of(candidate, base_key(candidate)))) {
          continue;
        }
        if (!plans.empty() && spare_traces-- <= 0) continue;
      }
      if (trace_for(key_of(candidate)) == nullptr) continue;
      const Peak peak = peak_of(candidate, key_of(candidate));
      if (!fits(candidate, peak)) continue;
      if (plans.empty()) best = seconds;
      shown.insert(kind);
      plans.push_back(plan_for(candidate, peak, seconds / best));
      if (plans.size() == kMaxPlans || !options_.chooses) break;
    }
    if (plans.empty()) refuse(ranked);
    return plans;
  }

 private:
  struct Ranked {
    double seconds;
    /// See `least_peak`.
    double least;
    Candidate candidate;
  };

  TraceKey key_of(const Candidate& one) const {
    const int parts = one.settings.cp_size;
    return {one.rows, (options_.seq_len + parts - 1) / parts, one.settings.activation_checkpointing,
            detail::compute_type(one.settings)};
  }

  /// The trace from which its time is scaled.
  TraceKey base_key(const Candidate& one) const {
    TraceKey key = key_of(one);
    key.rows = min_rows_;
    key.length = options_.seq_len;
    return key;
  }

  /// Null if the model refuses that batch, as an exported one may.
  const StepTrace* trace_for(const TraceKey& key) {
    const auto [entry, is_new] = traces_.try_emplace(key);
    try {
      if (is_new) entry->second = trace_step(model_, step_, key, options_.on_gpus);
    } catch (const std::exception&) {
      if (!refusal_) refusal_ = std::current_exception();
    }
    return entry->second ? &*entry->second : nullptr;
  }

  const WeightShares& weight_shares(int ranks) {
    return weight_shares_.try_emplace(ranks, model_, ranks, step_.head_width).first->second;
  }

  const StepShares& step_shares(const TraceKey& key, int ranks) {
    return step_shares_.try_emplace({key, ranks}, *trace_for(key), weight_shares(ranks))
        .first->second;
  }

  Peak peak_of(const Candidate& one, const TraceKey& key) {
    const int ranks = one.settings.tp_size;
    return predict_peak(
        {model_, step_, one, weight_shares(ranks), *trace_for(key), step_shares(key, ranks)});
  }

  /// A batch norm takes no batch of one row.
  void find_min_rows() {
    std::vector<std::int64_t> tries = {1, 2};
    if (options_.batch_size && given_.pp_size == 1 && !options_.chooses) {
      tries = {*options_.batch_size};
    }
    if (step_.layers && step_.layers->fixed_rows) tries = {*step_.layers->fixed_rows};
    for (const std::int64_t rows : tries) {
      min_rows_ = rows;
      if (trace_for(base_key({given_})) == nullptr) continue;
      refusal_ = nullptr;
      return;
    }
    std::rethrow_exception(refusal_);
  }

  /// Whether it has a setting that was chosen, and would do nothing for this model.
  bool is_moot(const Candidate& one, const StepTrace& trace) {
    const Settings& own = one.settings;
    return (own.activation_checkpointing != given_.activation_checkpointing &&
            !trace.is_checkpointed) ||
           (own.tp_size != given_.tp_size && !weight_shares(own.tp_size).slices_any) ||
           (own.cp_size != given_.cp_size && step_shares(base_key(one), 1).key_bytes == 0);
  }

  std::vector<Ranked> rank_candidates() {
    find_min_rows();
    std::map<std::tuple<int, int, std::optional<Quantization>>, ModelBytes> sizes;
    std::vector<Ranked> ranked;
    for (Candidate& one : list_candidates(model_, step_, options_, given_, min_rows_)) {
      const StepTrace* trace = trace_for(base_key(one));
      if (trace == nullptr) std::rethrow_exception(refusal_);
      if (is_moot(one, *trace)) continue;
      const int ranks = one.settings.tp_size;
      const auto [entry, is_new] =
          sizes.try_emplace({ranks, one.settings.pp_size, one.quantization});
      if (is_new) entry->second = model_bytes(model_, one, weight_shares(ranks));
      const StepShares& shares = step_shares(base_key(one), ranks);
      const double scale =
          static_cast<double>(one.rows) / static_cast<double>(min_rows_ * one.settings.cp_size);
      double seconds =
          seconds_per_row(one, entry->second, step_.optimizer_tensors, *trace, shares, scale);
      if (!options_.global_batch_size && !options_.batch_size) {
        seconds *= std::pow(kGainForLargerStep, std::log2(one.step_rows()));
      }
      ranked.push_back(
          {seconds,
           least_peak(one, entry->second, step_.optimizer_tensors, scale * shares.saved_bytes),
           std::move(one)});
    }
    std::ranges::stable_sort(ranked, {}, &Ranked::seconds);
    return ranked;
  }

  /// The memory to give a rank with that peak.
  static std::uint64_t room_for(const Candidate& one, double peak) {
    return static_cast<std::uint64_t>((peak * kMargin) +
                                      (one.on_gpus ? 0 : kCodeBytes / one.ranks_per_machine()));
  }

  bool fits(const Candidate& one, double peak) const {
    return options_.max_memory == 0 || room_for(one, peak) <= options_.max_memory;
  }

  bool fits_elsewhere(const Candidate& one, const Peak& peak) const {
    const bool chose_disk = one.settings.optimizer_state_dir != given_.optimizer_state_dir;
    return (options_.max_host_memory == 0 || static_cast<double>(peak.host_bytes) * kMargin <=
                                                 static_cast<double>(options_.max_host_memory)) &&
           (!chose_disk || peak.disk_bytes * one.ranks_per_machine() <= disk_room_);
  }

  bool fits(const Candidate& one, const Peak& peak) const {
    return fits(one, static_cast<double>(peak.use.total())) && fits_elsewhere(one, peak);
  }

  TrainingPlan plan_for(const Candidate& one, const Peak& peak, double relative_time) const {
    WorldSettings settings = options_.settings;
    for (const Setting& setting : setting_table()) {
      if (is_planned(setting.name) || !setting.is_default(one.settings)) {
        settings[setting.name] = setting.print(one.settings);
      }
    }
    return {.settings = std::move(settings),
            .flags = flags_for(one.settings),
            .batch_size = one.batch_size(),
            .global_batch_size = one.step_rows(),
            .quantization = one.quantization,
            .peak = peak.use,
            .host_bytes = peak.host_bytes,
            .disk_bytes = peak.disk_bytes,
            .relative_time = relative_time};
  }

  [[noreturn]] void refuse(std::vector<Ranked> ranked) {
    constexpr std::size_t kTried = 200;
    if (ranked.empty()) {
      fail(
          "no mesh of {} ranks goes with these settings and batches: the global batch must be the "
          "batch size times the data-parallel ranks times the accumulation steps",
          given_.num_processes.value());
    }
    std::ranges::stable_sort(ranked, {}, &Ranked::least);
    std::optional<std::pair<const Candidate*, Peak>> smallest;
    int spare_traces = kTracesForOthers;
    for (const auto& [seconds, least, one] :
         std::span(ranked).first(std::min(ranked.size(), kTried))) {
      if (!traces_.contains(key_of(one)) && smallest && spare_traces-- <= 0) continue;
      if (trace_for(key_of(one)) == nullptr) continue;
      const Peak peak = peak_of(one, key_of(one));
      const auto order = [&](const Candidate& its, const Peak& own) {
        return std::pair(!fits_elsewhere(its, own), own.use.total());
      };
      if (!smallest || order(one, peak) < order(*smallest->first, smallest->second)) {
        smallest = {&one, peak};
      }
    }
    if (!smallest) std::rethrow_exception(refusal_);
    const auto& [one, peak] = *smallest;
    std::string needs = size_text(room_for(*one, static_cast<double>(peak.use.total())));
    if (peak.host_bytes > 0) needs += ", with " + size_text(peak.host_bytes) + " of the host's";
    if (peak.disk_bytes > 0) needs += ", and " + size_text(peak.disk_bytes) + " of disk";
    fail(
        "nothing fits in {} for each rank: the smallest plan needs {} ({}, in batches of {}). Give "
        "it more memory or ranks, or shorter rows{}",
        size_text(options_.max_memory), needs, fmt::join(flags_for(one->settings), " "),
        one->batch_size(), options_.allow_bf16 ? "" : ", or allow bf16");
  }

  const TrainingStep& step_;
  const TrainingPlanOptions& options_;
  Settings given_;
  Outline model_;
  std::uint64_t disk_room_ =
      options_.offload_folder.empty() ? 0 : disk_room(options_.offload_folder);
  std::int64_t min_rows_ = 1;
  std::map<TraceKey, std::optional<StepTrace>> traces_;
  /// Of the first batch that the model has refused.
  std::exception_ptr refusal_;
  std::map<int, WeightShares> weight_shares_;
  std::map<std::pair<TraceKey, int>, StepShares> step_shares_;
};

}  // namespace
}  // namespace muster::planning

std::vector<muster::TrainingPlan> muster::plan_training(ModuleRef model, const TrainingStep& step,
                                                        const TrainingPlanOptions& options) {
  if (!step.make_batch || !step.loss) fail("a step to plan needs its make_batch and its loss");
  return planning::Search(model, step, options).run();
}
