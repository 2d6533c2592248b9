#include "runtime/planning/candidates.h"

#include <bit>

#include "base/conflict.h"
#include "base/planned_settings.h"
#include "runtime/ranks/shard_size.h"

namespace muster::planning {
namespace {

/// Where no size of a step is given. Larger batches gain little.
constexpr std::int64_t kMaxChosenRows = 64;
constexpr int kMaxTensorRanks = 8;
constexpr int kMaxContextRanks = 16;

std::vector<int> divisors_of(std::int64_t number, std::int64_t largest) {
  std::vector<int> divisors;
  for (int one = 1; one <= std::min(number, largest); ++one) {
    if (number % one == 0) divisors.push_back(one);
  }
  return divisors;
}

/// Each needs a trace, so of those within a factor of two only the largest is kept.
std::vector<int> spread_out(std::vector<int> sizes) {
  std::ranges::reverse(sizes);
  const auto rest = std::ranges::unique(
      sizes, {}, [](int size) { return std::bit_ceil(static_cast<unsigned>(size)); });
  sizes.erase(rest.begin(), rest.end());
  return sizes;
}

class CandidateList {
 public:
  CandidateList(const TrainingPlanOptions& options, const Settings& given)
      : options_(options), all_{{given, options.on_gpus}} {}

  bool is_free(const char* name) const {
    return options_.chooses && !options_.settings.contains(name);
  }

  /// Replaces each with those that `add` makes of it.
  template <typename Add>
  void expand(const Add& add) {
    for (const Candidate& one : std::exchange(all_, {})) add(one, all_);
  }

  template <typename Value>
  void vary(const char* name, Value Settings::* field, const std::vector<Value>& values) {
    if (!is_free(name)) return;
    expand([&](Candidate one, std::vector<Candidate>& out) {
      for (const Value& value : values) {
        one.settings.*field = value;
        out.push_back(one);
      }
    });
  }

  template <typename Test>
  void drop(const Test& test) {
    std::erase_if(all_, test);
  }

  std::vector<Candidate> take() && { return std::move(all_); }

 private:
  const TrainingPlanOptions& options_;
  std::vector<Candidate> all_;
};

void vary_mesh(CandidateList& list, const Outline& model, const TrainingPlanOptions& options,
               const Candidate& given) {
  const int ranks = given.ranks();
  const bool is_packed = std::ranges::any_of(
      model.weights(), [](const Weight& weight) { return weight.packed_bytes.has_value(); });
  list.vary("pp_size", &Settings::pp_size,
            divisors_of(ranks, model.is_divisible() ? model.max_stages() : 1));
  if (!model.is_torchscript()) {
    const int local = given.ranks_per_machine();
    list.vary("tp_size", &Settings::tp_size, divisors_of(local, is_packed ? 1 : kMaxTensorRanks));
    list.vary(
        "cp_size", &Settings::cp_size,
        divisors_of(ranks, std::clamp<std::int64_t>(options.seq_len / 2, 1, kMaxContextRanks)));
  }
  list.drop([&](const Candidate& one) {
    return ranks % one.settings.model_parallel_size() != 0 ||
           one.settings.pp_size > std::max(model.max_stages(), 1) ||
           (is_packed && one.settings.tp_size > 1);
  });
}

void vary_strategy(CandidateList& list, const Outline& model, const TrainingPlanOptions& options) {
  using enum Sharding;
  list.vary("use_fsdp", &Settings::use_fsdp, {false, true});
  list.vary("fsdp_sharding_strategy", &Settings::fsdp_sharding,
            {kFullShard, kShardGradOp, kHybridShard, kHybridShardZero2});
  if (options.on_gpus) {
    list.vary("fsdp_offload_params", &Settings::fsdp_offload_params, {false, true});
  }
  if (!model.has_experts()) {
    list.vary("fsdp_step_in_backward", &Settings::fsdp_step_in_backward, {false, true});
  }
  list.drop([&](const Candidate& one) {
    if (one.data_parallel() % one.shard_size() != 0) return true;
    const bool is_moot =
        (one.settings.is_hybrid() &&
         (one.shard_size() == 1 || one.shard_size() == one.data_parallel())) ||
        (one.keeps_units_unsharded() && (one.reads_in_place() || one.shard_ranks() == 1));
    const bool shards_nothing = one.is_fsdp() && one.shard_ranks() == 1 && !one.offloads() &&
                                !one.settings.fsdp_step_in_backward;
    return (is_moot && list.is_free("fsdp_sharding_strategy")) ||
           (shards_nothing && list.is_free("use_fsdp"));
  });
}

void vary_arithmetic(CandidateList& list, const Outline& model,
                     const TrainingPlanOptions& options) {
  if (options.allow_bf16) {
    list.vary("mixed_precision", &Settings::mixed_precision, {Precision::kNo, Precision::kBf16});
    list.vary("optimizer_state_dtype", &Settings::optimizer_state_dtype,
              {StateDtype::kAuto, StateDtype::kBf16});
  }
  const auto is_packable = [](const Weight& one) {
    return one.packable_bytes && !one.packed_bytes;
  };
  if (!options.allow_quantization || !options.chooses ||
      std::ranges::none_of(model.weights(), is_packable)) {
    return;
  }
  list.expand([](Candidate one, std::vector<Candidate>& out) {
    out.push_back(one);
    for (const Quantization type : {Quantization::kInt8, Quantization::kInt4}) {
      one.quantization = type;
      if (one.settings.tp_size == 1) out.push_back(one);
    }
  });
}

/// Adds the ways to cut a rank's rows of a step into batches and micro-batches.
void add_batches(Candidate one, const CandidateList& list, const TrainingPlanOptions& options,
                 std::optional<std::int64_t> fixed_rows, std::vector<Candidate>& out) {
  const int given_steps = one.settings.gradient_accumulation_steps;
  const bool chooses_steps =
      options.global_batch_size && !options.settings.contains("gradient_accumulation_steps");
  const std::optional<int> given_parts = one.settings.pp_microbatches;
  const int stages = one.settings.pp_size;
  const auto add = [&](std::int64_t rows, std::int64_t batch, std::int64_t steps) {
    if (batch % rows != 0 || options.batch_size.value_or(batch) != batch ||
        fixed_rows.value_or(rows) != rows || (!chooses_steps && steps != given_steps)) {
      return;
    }
    one.rows = rows;
    one.settings.gradient_accumulation_steps = static_cast<int>(steps);
    if (stages > 1) one.settings.pp_microbatches = static_cast<int>(batch / rows);
    out.push_back(one);
  };

  std::optional<std::int64_t> own;  // The rank's rows of a step.
  if (options.batch_size) own = *options.batch_size * given_steps;
  if (options.global_batch_size) {
    if (*options.global_batch_size % one.data_parallel() != 0) return;
    own = *options.global_batch_size / one.data_parallel();
  }
  const int parts = given_parts.value_or(stages > 1 ? kMicrobatchesPerStage * stages : 1);
  if (!own) {
    for (const int rows : fixed_rows ? std::vector{static_cast<int>(*fixed_rows)}
                                     : divisors_of(kMaxChosenRows, kMaxChosenRows)) {
      add(rows, std::int64_t{rows} * parts, given_steps);
    }
    return;
  }
  const std::int64_t whole = options.batch_size.value_or(*own / (chooses_steps ? 1 : given_steps));
  if (whole == 0 || *own % whole != 0) return;
  if (stages > 1 && !list.is_free("pp_microbatches")) {
    const std::int64_t rows = (whole + parts - 1) / parts;
    add(rows, whole, *own / whole);
    return;
  }
  std::vector<int> sizes = spread_out(divisors_of(whole, 1 << 16));
  if (fixed_rows) sizes = {static_cast<int>(*fixed_rows)};
  for (const int rows : sizes) {
    if (whole % rows != 0) continue;
    const std::int64_t batch =
        std::int64_t{rows} * divisors_of(whole / rows, stages > 1 ? kMaxMicrobatches : 1).back();
    if (*own % batch == 0) add(rows, batch, *own / batch);
  }
}

}  // namespace

int Candidate::shard_size() const {
  return detail::shard_size_under(settings, data_parallel(),
                                  ranks_per_machine() / settings.cp_size / settings.tp_size);
}

std::vector<Candidate> list_candidates(const Outline& model, const TrainingStep& step,
                                       const TrainingPlanOptions& options, const Settings& given,
                                       std::int64_t min_rows) {
  CandidateList list(options, given);
  vary_mesh(list, model, options, {given});
  vary_strategy(list, model, options);
  list.drop([](const Candidate& one) { return first_conflict(one.settings).has_value(); });
  list.vary("activation_checkpointing", &Settings::activation_checkpointing, {false, true});
  if (!options.offload_folder.empty() && step.optimizer_tensors > 0) {
    list.vary("optimizer_state_dir", &Settings::optimizer_state_dir,
              {std::string(), options.offload_folder.string()});
  }
  vary_arithmetic(list, model, options);
  list.expand([&](const Candidate& one, std::vector<Candidate>& out) {
    add_batches(one, list, options, step.layers ? step.layers->fixed_rows : std::nullopt, out);
  });
  list.drop([&](const Candidate& one) {
    return one.rows < min_rows ||
           (one.settings.fsdp_step_in_backward && first_conflict(one.settings));
  });
  return std::move(list).take();
}

}  // namespace muster::planning
