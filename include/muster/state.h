#pragma once

#include <muster/options.h>
#include <muster/tensor_file.h>

#include <concepts>

namespace muster {

/// Fill it by field name. It must be the same on all ranks.
struct SaveStateOptions {
  /// The checkpoint's number, which `load_state` returns. Empty: how often the optimizer has
  /// stepped.
  std::optional<std::uint64_t> step{};
  /// How many checkpoints to keep, this one included. 0: all.
  std::size_t total_limit = 0;
  /// Whether to return as soon as the state is copied in memory. The checkpoint is then completed
  /// by a later optimizer step, by `wait_for_save`, or when the `Accelerator` or the program ends.
  bool asynchronous = false;
  /// Whether the folder may hold the checkpoints of another run, one that this run was not loaded
  /// from. They are then replaced and pruned like its own.
  bool overwrite = false;
  /// Called on each rank once no crash can lose the checkpoint, unless the `Accelerator` is ending.
  std::function<void(const std::filesystem::path&)> on_complete{};
};

/// Fill it by field name. It must be the same on all ranks.
struct LoadStateOptions {
  /// Whether the data loaders may differ from the saved ones, as with a dataset of another size.
  /// The epoch that was under way may then repeat or miss examples.
  bool allow_other_data = false;
};

/// Something of the program's own that belongs in a checkpoint.
template <typename Object>
concept Stateful = requires(Object& object, const TensorMap& state) {
  { object.state_dict() } -> std::convertible_to<TensorMap>;
  object.load_state_dict(state);
};

/// Fill it by field name.
struct RegisterOptions {
  /// Whether each rank has a state of its own, which ties the checkpoint to its rank count.
  /// Otherwise rank 0's is saved, and all ranks load that.
  bool per_rank = false;
};

/// Writes a model of a checkpoint as `save_model` would, a few MiB at a time. `checkpoint` may also
/// be a folder of checkpoints, for its newest. Models count in the order of their `prepare`. It
/// needs no `Accelerator`, and no other rank. What is in a folder `model-files` beside the
/// checkpoints, such as a config and a tokenizer, is copied along with the first model. Of a model
/// with LoRA adapters it writes those, as `save_lora` would.
void merge_weights(const std::filesystem::path& checkpoint, const std::filesystem::path& folder,
                   const SaveModelOptions& options = {}, std::size_t model = 0);

}  // namespace muster
