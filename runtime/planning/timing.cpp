#include "runtime/planning/timing.h"

#include "core/kernels/processor.h"

#include <cmath>

namespace muster::planning {
namespace {

/// For one rank, in flop and bytes a second.
struct Rates {
  double float32;
  double half;
  double memory;
  /// To a rank of the same machine, and of another.
  double near;
  double far;
  /// The seconds that an operator and a collective take at least.
  double launch;
  double latency;
};

constexpr Rates kOneCore = {80e9, 200e9, 12e9, 4e9, 0.3e9, 4e-6, 50e-6};
constexpr Rates kGpu = {45e12, 550e12, 2.5e12, 150e9, 25e9, 6e-6, 15e-6};
constexpr double kHostLink = 20e9;
constexpr double kDisk = 3e9;
/// Fresh pages of shared memory, which come one small page at a time.
constexpr double kFreshPages = 1.5e9;
/// Of a collective beside the computation, the share that a GPU still waits for.
constexpr double kNeverHidden = 0.1;

/// For each doubling of the ranks that share an operator: products shrink, and ranks wait.
constexpr double kModelParallelLoss = 0.08;

Rates rates_for(const Candidate& candidate) {
  if (candidate.on_gpus) return kGpu;
  const core::Processor& processor = core::this_processor();
  Rates rates = kOneCore;
  const bool is_bf16 = candidate.settings.mixed_precision == Precision::kBf16;
  if (!(is_bf16 ? processor.has_bf16 : processor.has_fp16)) rates.half = 0.8 * rates.float32;
  return rates;
}

/// What each rank sends in an all-gather or a reduce-scatter, as a share of the whole.
double sent_among(int ranks) { return 1 - (1.0 / ranks); }

}  // namespace

double seconds_per_row(const Candidate& candidate, const ModelBytes& bytes,
                       double optimizer_tensors, const StepTrace& trace, const StepShares& shares,
                       double scale) {
  const Settings& settings = candidate.settings;
  const Rates rates = rates_for(candidate);
  const auto link_among = [&](int neighbours) {
    return candidate.is_on_one_machine(neighbours) ? rates.near : rates.far;
  };
  const bool is_mixed = settings.mixed_precision != Precision::kNo;
  const int stages = settings.pp_size;
  const int shards = candidate.shard_ranks();
  const int replicas = candidate.data_parallel() * settings.cp_size / shards;

  // One pass on one stage.
  const double work =
      (1 + (kModelParallelLoss * std::log2(settings.tp_size * settings.cp_size))) *
      ((scale * shares.flop / (is_mixed ? rates.half : rates.float32)) +
       (((scale * shares.activation_traffic) + shares.weight_traffic) / rates.memory));
  const double exchanges =
      (2 * scale * shares.exchanged_bytes * sent_among(settings.tp_size) / rates.near) +
      (shares.exchanges * rates.latency) +
      (6 * scale * shares.key_bytes * (settings.cp_size - 1) / link_among(1));
  const double launches = static_cast<double>(trace.operators.size()) * rates.launch *
                          (settings.tp_size * settings.cp_size > 1 ? 2 : 1) *
                          (candidate.is_fsdp() ? 1.2 : 1);
  const double compute = ((work + exchanges + launches) / stages) +
                         (((3 * bytes.trained) + (12 * bytes.expanded)) / rates.memory);
  double gathers = 0;
  if (candidate.is_fsdp() && !candidate.reads_in_place()) {
    const double gathered = bytes.stored * (candidate.keeps_units_unsharded() ? 1 : 2) /
                            (is_mixed && bytes.expanded == 0 ? 2 : 1);
    gathers = (gathered + bytes.trained) * sent_among(shards) / link_among(candidate.shard_size());
    if (candidate.offloads()) gathers += (gathered + bytes.trained) / shards / kHostLink;
  }
  const double averaging =
      2 * bytes.trained / shards * sent_among(replicas) / link_among(candidate.data_parallel());
  // On the CPU, collectives take the cores that compute.
  const auto beside = [&](double seconds, double cover) {
    return candidate.on_gpus ? std::max(seconds - cover, 0.0) + (kNeverHidden * seconds) : seconds;
  };
  const double turns =
      (candidate.microbatches() + stages - 1.0) * settings.gradient_accumulation_steps;
  const double passes =
      turns * (compute + beside(gathers, compute) + (stages > 1 ? 10 * rates.latency : 0)) +
      beside(averaging, compute / 2);

  const double own = bytes.trained / shards;
  const double state = own * optimizer_tensors;
  double update =
      ((3 * own) + (2 * state)) / (candidate.offloads() ? kOneCore.memory : rates.memory);
  if (settings.optimizer_state_dtype == StateDtype::kBf16) update *= 2;
  if (!settings.optimizer_state_dir.empty()) {
    update += 2 * state / kDisk * (candidate.on_gpus ? candidate.ranks_per_machine() : 1);
  }
  if (settings.fsdp_step_in_backward) {
    update += own / (candidate.on_gpus ? rates.memory : kFreshPages);
  }
  return (passes + update) / static_cast<double>(candidate.step_rows());
}

}  // namespace muster::planning
