#pragma once

#include <muster/layers.h>
#include <muster/quantize.h>
#include <muster/world.h>

#include <filesystem>

// What `muster plan` does, for any model. Fill these structs by field name. Releases may add
// fields.
namespace muster {

/// What a program does with a batch. The planner runs it on tensors without data, where it reads
/// zeros for whatever depends on the weights.
struct TrainingStep {
  /// A batch on the CPU. `length` is the options' `seq_len`, or a part of that.
  std::function<TensorMap(std::int64_t rows, std::int64_t length)> make_batch;
  /// The forward pass.
  std::function<at::Tensor(const TensorMap& batch)> loss;
  /// With these, pipelines are considered too.
  std::optional<Layers> layers{};
  /// The tensors of state that the optimizer keeps for each weight: 2 for AdamW, 0 for plain SGD.
  double optimizer_tensors = 2;
  /// Whether checkpoints are written from a copy in memory.
  bool saves_asynchronously = false;
  /// As the program gives it to `prepare`, in its `ParallelPlan`.
  std::int64_t head_width = 0;
};

/// The machines, and what may be chosen.
struct TrainingPlanOptions {
  /// These stay as they are. Give `num_processes`, and `num_machines` if there are several.
  WorldSettings settings{};
  /// Whether each rank has a GPU.
  bool on_gpus = false;
  /// The bytes that each rank may take: of its GPU, or else of its machine. 0: any number.
  std::uint64_t max_memory = 0;
  /// On GPUs, the bytes that each rank may take of its machine. 0: any number.
  std::uint64_t max_host_memory = 0;
  /// The tokens of a row. 0: its rows are no sequences, so context parallelism is not considered.
  std::int64_t seq_len = 0;
  /// The rows of a step, over all ranks. Empty: as many as is fastest for each.
  std::optional<std::int64_t> global_batch_size{};
  /// The rows of a data-parallel rank's batch, if they are not to be chosen.
  std::optional<std::int64_t> batch_size{};
  /// Where the optimizer's state may go. Empty: it stays in memory.
  std::filesystem::path offload_folder{};
  /// Whether it may compute in bf16, and keep the optimizer's state in that.
  bool allow_bf16 = false;
  /// Whether it may quantise frozen weights.
  bool allow_quantization = false;
  /// False: no setting is chosen, so the one plan predicts `settings` as they are.
  bool chooses = true;
};

/// What a rank has at its peak, in bytes.
struct MemoryUse {
  /// Before any tensor, and what the allocator keeps or wastes.
  std::uint64_t process = 0;
  /// The rank's own, with the model's buffers.
  std::uint64_t weights = 0;
  /// Its own, and whole ones on their way to it.
  std::uint64_t gradients = 0;
  /// That which is not on disk.
  std::uint64_t optimizer = 0;
  /// All else that the passes make.
  std::uint64_t activations = 0;
  /// Of weights that are all-gathered, cast, expanded, loaded or saved.
  std::uint64_t copies = 0;

  /// A page that CPU ranks share counts for each in part, and the libraries' code does not count.
  std::uint64_t total() const {
    return process + weights + gradients + optimizer + activations + copies;
  }
};

/// One way to train.
struct TrainingPlan {
  /// Those that were given, and each that was chosen.
  WorldSettings settings;
  /// The same for `muster launch`, without the defaults.
  std::vector<std::string> flags;
  /// The rows of each data-parallel rank's batch.
  std::int64_t batch_size = 0;
  /// Those of a step, over all ranks and accumulated batches.
  std::int64_t global_batch_size = 0;
  /// If the program is to call `quantize`.
  std::optional<Quantization> quantization;
  /// Of the fullest rank, where it computes.
  MemoryUse peak;
  /// What a rank on a GPU has in its machine's memory besides.
  std::uint64_t host_bytes = 0;
  /// What a rank has on disk.
  std::uint64_t disk_bytes = 0;
  /// A rough estimate of the time for a row, over that of the first plan.
  double relative_time = 1;
};

/// Up to five plans that fit, the fastest first. Throws if none does, with what the smallest takes.
/// It starts no rank, and leaves the model as it is. Give it one that has not been prepared, from
/// `init_empty_weights` or on the CPU.
std::vector<TrainingPlan> plan_training(ModuleRef model, const TrainingStep& step,
                                        const TrainingPlanOptions& options);

}  // namespace muster
