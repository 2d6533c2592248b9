#pragma once

#include <muster/module_ref.h>
#include <muster/optimizer.h>
#include <muster/options.h>
#include <muster/partial_state.h>

#include <memory>

namespace muster {

enum class DistributedType : std::uint8_t { kSingle, kDdp, kFsdp };

/// While this lives, a module's weights are whole on this rank. See `Accelerator::full_weights`.
class [[nodiscard]] FullWeights {
  friend class Accelerator;
  std::vector<std::shared_ptr<void>> holds_;
};

/// One rank's view of the job, as `muster launch` set it up; with no launcher, a job of one rank.
///
/// Functions marked "collective" must be called by all ranks, in the same order and from one
/// thread. The accelerator must outlive the training and saving of the models that it prepares.
class Accelerator : public PartialState {
 public:
  /// Collective the first time in a process: the ranks meet here.
  Accelerator();
  Accelerator(Accelerator&&) noexcept;
  Accelerator& operator=(Accelerator&&) noexcept;
  ~Accelerator();

  DistributedType distributed_type() const;

  using PartialState::prepare;
  /// Collective. Prepares the model in place, on `device()`. Its weights come from the checkpoint,
  /// and what that does not supply from rank 0's model. Under FSDP, every later use of them is
  /// collective too.
  void prepare(ModuleRef model, const PrepareOptions& options = {});
  /// Prepares an optimizer whose parameters all belong to prepared models.
  [[nodiscard]] Optimizer prepare(torch::optim::Optimizer& optimizer);
  /// Collective. Prepares the model, then its optimizer.
  [[nodiscard]] Optimizer prepare(ModuleRef model, torch::optim::Optimizer& optimizer,
                                  const PrepareOptions& options = {});

  /// Collective. Adds the gradients of `loss`, averaged over the ranks, to those of the models.
  void backward(const at::Tensor& loss, bool retain_graph = false);
  /// Collective. Scales the gradients so that their norm, over all shards, is at most `max_norm`.
  /// Returns the norm that they had.
  double clip_grad_norm_(const std::vector<at::Tensor>& parameters, double max_norm,
                         double norm_type = 2);

  /// Collective. Writes the weights as safetensors through rank 0, a piece at a time.
  void save_model(ModuleRef model, const std::filesystem::path& folder,
                  const SaveOptions& options = {});
  /// Collective. Keeps a module's weights whole, for code that reads their memory directly or that
  /// runs on one rank alone. Changes last if all ranks make the same ones.
  FullWeights full_weights(ModuleRef module);
  /// Lets go of the models prepared so far. All ranks must call it; those models cannot train on.
  void free_memory();

 private:
  std::shared_ptr<detail::PreparedModels> models_;
};

}  // namespace muster
