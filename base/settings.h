#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace muster {

enum class Backend : std::uint8_t { kAuto, kShm, kTcp, kMpi, kNccl };
enum class CpuMatmul : std::uint8_t { kAuto, kOnednn, kLibtorch };
enum class Precision : std::uint8_t { kNo, kFp16, kBf16 };
enum class ReduceDtype : std::uint8_t { kAuto, kFp32, kFp16, kBf16 };
enum class Sharding : std::uint8_t {
  kFullShard,
  kShardGradOp,
  kNoShard,
  kHybridShard,
  kHybridShardZero2
};
enum class BackwardPrefetch : std::uint8_t { kPre, kPost, kNone };
enum class StateDtype : std::uint8_t { kAuto, kBf16 };
enum class StateDictType : std::uint8_t { kSharded, kFull };
enum class StageSchedule : std::uint8_t { k1F1B, kInterleaved, kZeroBubble };
enum class WrapPolicy : std::uint8_t { kAuto, kByClass, kBySize, kNone };

inline constexpr int kMaxProcesses = 65536;
/// Where several launchers meet, unless a port is given. It is Accelerate's and torchrun's.
inline constexpr int kCustomaryPort = 29500;
/// The parameters that make a unit under `WrapPolicy::kBySize` by default, as in Accelerate.
inline constexpr std::int64_t kDefaultUnitSize = 100'000'000;

/// Everything that the launcher and the ranks are told. base/table.h describes each field.
struct Settings {
  std::optional<int> num_processes;
  bool cpu = false;
  /// Empty: all.
  std::vector<std::string> gpu_ids;
  int num_cpu_threads_per_process = 0;
  bool enable_cpu_affinity = false;
  bool cpu_allocator_cache = true;
  CpuMatmul cpu_matmul = CpuMatmul::kAuto;
  bool gpu_kernels = false;

  double grace_period_seconds = 5;
  int max_restarts = 0;
  std::string log_dir;

  /// In an elastic job, the most.
  std::optional<int> num_machines;
  /// Only an elastic job has it.
  std::optional<int> min_machines;
  std::optional<int> machine_rank;
  std::string main_process_ip;
  int main_process_port = 0;
  std::string rdzv_id;
  std::string mpirun_hostfile;
  /// Empty: the user's own.
  std::string secret_file;
  /// Empty: that of the secret file.
  std::string rdzv_dir;
  double heartbeat_timeout_seconds = 10;

  Backend backend = Backend::kAuto;
  double timeout_seconds = 1800;
  double ddp_bucket_cap_mib = 25;

  Precision mixed_precision = Precision::kNo;
  ReduceDtype gradient_reduce_dtype = ReduceDtype::kAuto;
  int gradient_accumulation_steps = 1;
  /// 0: none.
  double gradient_clipping = 0;
  bool activation_checkpointing = false;
  bool fused_optimizer = true;
  StateDtype optimizer_state_dtype = StateDtype::kAuto;
  /// Empty: the state is in memory.
  std::string optimizer_state_dir;

  int tp_size = 1;
  int cp_size = 1;
  int pp_size = 1;
  std::optional<int> pp_microbatches;
  StageSchedule pp_schedule = StageSchedule::k1F1B;
  std::vector<std::string> pp_cuts;

  bool use_fsdp = false;
  Sharding fsdp_sharding = Sharding::kFullShard;
  std::optional<int> fsdp_shard_size;
  bool fsdp_offload_params = false;
  bool fsdp_step_in_backward = false;
  bool fsdp_shared_memory = true;
  bool fsdp_forward_prefetch = true;
  BackwardPrefetch fsdp_backward_prefetch = BackwardPrefetch::kPre;
  std::string fsdp_ignored_modules;
  StateDictType fsdp_state_dict_type = StateDictType::kSharded;
  WrapPolicy fsdp_wrap_policy = WrapPolicy::kAuto;
  std::vector<std::string> fsdp_wrap_classes;
  std::optional<std::int64_t> fsdp_min_num_params;

  bool is_elastic() const { return min_machines.has_value(); }
  bool may_use_gpus() const {
    return !cpu && (backend == Backend::kAuto || backend == Backend::kNccl);
  }
  /// The ranks that read the same rows.
  std::int64_t model_parallel_size() const { return std::int64_t{pp_size} * cp_size * tp_size; }
  bool is_hybrid() const {
    return fsdp_sharding == Sharding::kHybridShard || fsdp_sharding == Sharding::kHybridShardZero2;
  }
  bool operator==(const Settings&) const = default;
};

/// The defaults, overridden by the `MUSTER_*` variables that are set.
Settings settings_from_environment();

/// Throws if settings contradict each other, or if one would have no effect.
void check_consistent(const Settings& settings);

}  // namespace muster
