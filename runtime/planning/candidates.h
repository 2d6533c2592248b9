#pragma once

#include "runtime/planning/outline.h"

namespace muster::planning {

/// One way to train, whether it fits or not.
struct Candidate {
  /// With `num_processes`.
  Settings settings;
  bool on_gpus = false;
  std::optional<Quantization> quantization{};
  /// Those of a batch, or under a pipeline of a micro-batch.
  std::int64_t rows = 1;

  int ranks() const { return settings.num_processes.value(); }
  int ranks_per_machine() const { return std::max(ranks() / settings.num_machines.value_or(1), 1); }
  int data_parallel() const { return static_cast<int>(ranks() / settings.model_parallel_size()); }
  int microbatches() const { return settings.pp_microbatches.value_or(1); }
  std::int64_t batch_size() const { return rows * microbatches(); }
  /// The forward passes of a rank's step.
  int passes() const { return microbatches() * settings.gradient_accumulation_steps; }
  std::int64_t step_rows() const { return rows * passes() * data_parallel(); }

  bool offloads() const { return on_gpus && settings.fsdp_offload_params; }
  bool is_fsdp() const {
    return settings.use_fsdp && (settings.fsdp_sharding != Sharding::kNoShard || offloads());
  }
  /// Along `dp_shard`.
  int shard_size() const;
  /// Those that divide a unit among them.
  int shard_ranks() const { return is_fsdp() ? shard_size() * settings.cp_size : 1; }
  bool keeps_units_unsharded() const {
    return settings.fsdp_sharding == Sharding::kShardGradOp ||
           settings.fsdp_sharding == Sharding::kHybridShardZero2;
  }
  /// Whether so many data-parallel neighbours are on one machine.
  bool is_on_one_machine(int neighbours) const {
    return neighbours * settings.cp_size * settings.tp_size <= ranks_per_machine();
  }
  /// See Note [Shards in common memory].
  bool reads_in_place() const {
    return is_fsdp() && !on_gpus && settings.fsdp_shared_memory && is_on_one_machine(shard_size());
  }
  bool reduces_in_place() const {
    return reads_in_place() && shard_size() == data_parallel() && settings.cp_size == 1 &&
           settings.gradient_reduce_dtype <= ReduceDtype::kFp32;
  }
};

/// All that the options allow and the settings do not refuse, the plainest first. A batch has at
/// least `min_rows`.
std::vector<Candidate> list_candidates(const Outline& model, const TrainingStep& step,
                                       const TrainingPlanOptions& options, const Settings& given,
                                       std::int64_t min_rows);

}  // namespace muster::planning
