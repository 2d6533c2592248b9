#pragma once

#include <c10/core/ScalarType.h>

#include <muster/parallel_plan.h>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

// Fill these structs by field name, as in `{.batch_size = 8}`. Releases may add fields.
namespace muster {

/// How `reduce` combines the ranks' values.
enum class Reduction : std::uint8_t { kSum, kMean, kMin, kMax };

/// Which ranks read a model's files.
enum class LoadMode : std::uint8_t {
  kAuto,    ///< `kSliced` when all ranks see the same files, else `kRank0`.
  kRank0,   ///< Rank 0 alone opens the files, and streams them out.
  kSliced,  ///< Each rank reads its own part.
};

/// How a model is prepared, and where its weights come from. All ranks must give the same, but for
/// the path, which may differ from machine to machine.
struct PrepareOptions {
  /// A file of safetensors, `torch.save` or `torch::save`, an index of shards, or a folder with
  /// one. Empty: none.
  std::filesystem::path weights{};
  /// Which ranks read them.
  LoadMode load_mode = LoadMode::kAuto;
  /// Turns a name in the checkpoint into the name in the model.
  std::function<std::string(const std::string&)> rename{};
  /// Tensors of the checkpoint to leave out, as shell patterns (`head.*`) on the renamed names.
  std::vector<std::string> ignore{};
  /// Tensors of the model that the checkpoint may lack, as shell patterns. They keep the values
  /// that their constructors give them.
  std::vector<std::string> allow_missing{};
  /// Whether every backward pass ends by copying rank 0's buffers to the other ranks. A buffer that
  /// has ever differed in shape between the ranks is left alone.
  bool broadcast_buffers = true;
  /// Whether batch norms train on the statistics of all ranks' batches, as one process would on the
  /// whole batch. All ranks must then run the same batch norms. Otherwise each uses its own batch.
  bool sync_batch_norm = true;
  /// How the model is spread over the ranks.
  ParallelPlan plan{};
};

/// How a model is written as safetensors.
struct SaveModelOptions {
  /// A larger model is split into several files with an index. A tensor is never split.
  std::uint64_t max_shard_bytes = 5'000'000'000;
  /// What floating-point tensors are stored as. Empty: each keeps its own type.
  std::optional<c10::ScalarType> dtype{};
  /// Whether a tied weight is stored under each of its names, as Python's `load_state_dict` wants
  /// it. Otherwise it has the first alone, as with Transformers and `safetensors.torch.load_model`.
  bool repeat_tied_weights = false;
};

}  // namespace muster
