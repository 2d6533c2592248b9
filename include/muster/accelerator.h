#pragma once

#include <muster/accelerator_options.h>
#include <muster/gradient_norm.h>
#include <muster/module_ref.h>
#include <muster/optimizer.h>
#include <muster/options.h>
#include <muster/partial_state.h>
#include <muster/pipeline.h>
#include <muster/scheduler.h>
#include <muster/scope.h>
#include <muster/state.h>

#include <muster/detail/preparable.h>
#include <memory>

namespace muster {
namespace detail {
class Profile;
class CheckpointManager;
}  // namespace detail

/// How prepared models are spread: not at all, as replicas, or by one of FSDP's strategies.
enum class DistributedType : std::uint8_t { kSingle, kDdp, kFsdp };

/// Trains models on the ranks of a job.
///
/// Functions marked "collective" must be called by all ranks, in the same order and from one
/// thread. The accelerator must outlive the training and saving of the models that it prepares.
class Accelerator : public PartialState {
 public:
  /// Collective the first time in a process: the ranks meet here.
  Accelerator() : Accelerator(AcceleratorOptions{}) {}
  /// The same, with options that win over the launcher's settings.
  explicit Accelerator(const AcceleratorOptions& options)
      : Accelerator(World::from_launcher(), options) {}
  /// For ranks that the program has brought together itself.
  explicit Accelerator(const World& world, const AcceleratorOptions& options = {});
  Accelerator(Accelerator&&) noexcept;
  Accelerator& operator=(Accelerator&&) noexcept;
  ~Accelerator();

  /// FSDP if the settings ask for it, even with `NO_SHARD`, and else DDP if there are several
  /// ranks.
  DistributedType distributed_type() const;
  /// From the options, or else from the launcher's settings.
  MixedPrecision mixed_precision() const;

  using PartialState::prepare;
  /// Collective. Prepares the model in place, on `device()`. Its weights come from the checkpoint,
  /// and what that does not supply from rank 0's model. Under FSDP, every later use of them is
  /// collective too.
  void prepare(ModuleRef model, const PrepareOptions& options = {});
  /// Collective. The same for a model that runs as a pipeline of these layers. A rank loads and
  /// holds only the parameters of its own stages. Prepare the optimizer afterwards, with all of
  /// them.
  [[nodiscard]] Pipeline prepare_pipeline(ModuleRef model, Layers layers,
                                          const PrepareOptions& options = {},
                                          const PipelineOptions& pipeline = {});

  /// Collective. Prepares tensors of no module, which are replicated under any strategy. Between
  /// steps, all ranks may add, remove and replace tensors alike, and call this again to
  /// give the new ones rank 0's values. The list must outlive the accelerator and its optimizers,
  /// or last until `free_memory`.
  void prepare(std::vector<at::Tensor>& tensors);
  /// Collective. Prepares the list, then its optimizer.
  [[nodiscard]] Optimizer prepare(std::vector<at::Tensor>& tensors,
                                  torch::optim::Optimizer& optimizer);
  /// Collective. Prepares an optimizer, after its models. Tensors of no prepared model get rank 0's
  /// values, and are trained in step as under DDP.
  [[nodiscard]] Optimizer prepare(torch::optim::Optimizer& optimizer);
  /// Collective. Prepares the model, then its optimizer.
  [[nodiscard]] Optimizer prepare(ModuleRef model, torch::optim::Optimizer& optimizer,
                                  const PrepareOptions& options = {});
  /// On all ranks alike. Ties a scheduler, which must outlive the result, to the steps of its
  /// optimizer.
  [[nodiscard]] Scheduler prepare(torch::optim::LRScheduler& scheduler, const Optimizer& optimizer);
  /// On all ranks alike. Lets a scheduler, which must outlive the result, see the same metric on
  /// all ranks.
  [[nodiscard]] PlateauScheduler prepare(torch::optim::ReduceLROnPlateauScheduler& scheduler);
  /// For any other arguments, it stops the compiler with a line that says what `prepare` takes.
  template <typename First, typename... Rest>
    requires detail::WrongForPrepare<First, Rest...>
  auto prepare(First&& /*first*/, Rest&&... /*rest*/) {
    static_assert(
        sizeof(First) == 0,
        "prepare() takes (model), (model, optimizer), (optimizer), (scheduler, prepared "
        "optimizer), a named std::vector of tensors, or a dataset. Give optimizers and "
        "schedulers as themselves, not as pointers, and the dataset in place of a loader");
    return detail::Refused{};
  }
  /// The same, with options in braces.
  template <typename First>
    requires detail::Unpreparable<First>
  auto prepare(First&& first, const LoaderOptions& /*options*/) {
    return prepare(std::forward<First>(first));
  }

  /// Collective. Adds the gradients of `loss`, averaged over the ranks, to those of the models.
  void backward(const at::Tensor& loss, bool retain_graph = false);
  /// Collective. Scales the gradients so that their norm, over all shards, is at most `max_norm`.
  /// Returns the norm that they had, which converts to `double`; only that makes the host wait for
  /// a GPU. Unless `sync_gradients()`, it does nothing and returns 0.
  GradientNorm clip_grad_norm_(const std::vector<at::Tensor>& parameters, double max_norm,
                               double norm_type = 2);
  /// Collective. Limits each element to ±`clip_value`. It does nothing unless `sync_gradients()`.
  void clip_grad_value_(const std::vector<at::Tensor>& parameters, double clip_value);

  /// Collective. Makes the backward passes in the scope one batch of an accumulation window, whose
  /// gradient is the mean over its batches and the ranks. `weight`, such as the number of tokens
  /// that the batch's loss is the mean of, makes that a weighted mean.
  Scope accumulate(std::optional<double> weight = {});
  /// Collective. Ends a window early, so that the optimizers take the next step.
  void end_accumulation();
  /// False from a window's first batch until its last. Optimizers and schedulers wait meanwhile.
  bool sync_gradients() const;
  /// The batches in a whole window.
  int gradient_accumulation_steps() const;
  /// Between windows, and on all ranks alike.
  void set_gradient_accumulation_steps(int steps);
  /// On all ranks alike. Backward passes in the scope leave their gradients for a later one, or for
  /// the next step, to share. Under FSDP those stay whole until then.
  Scope no_sync();
  /// Collective. In `body`, each replica of the model trains by itself, and their weights are
  /// averaged after every `steps` steps of an optimizer, and at the end.
  void local_sgd(int steps, const std::function<void()>& body);

  /// Switches mixed precision on or off for all that this thread computes in the scope.
  Scope autocast(bool enabled = true);
  /// 1 unless the precision is fp16. `grad()` never holds a scaled gradient.
  double loss_scale() const;

  /// Collective. Keeps a module's weights whole, for code that reads their memory directly or that
  /// runs on one rank alone. Changes last if all ranks make the same ones.
  Scope full_weights(ModuleRef module);
  /// Collective. In `body`, each rank may run forward passes of its own number and kind, as in
  /// generation. It must make no other collective call. Weights stay sharded.
  void run_uneven(const std::function<void()>& body);

  /// Collective. Starts to record where the time goes.
  void start_profile();
  /// Collective. Rank 0 writes what all ranks have recorded as a Chrome trace. Returns a line that
  /// sums up this rank's time and memory.
  std::string stop_profile(const std::filesystem::path& trace_file);

  /// Collective. Writes the weights as safetensors through rank 0, a piece at a time. LoRA adapters
  /// are merged into what is written.
  void save_model(ModuleRef model, const std::filesystem::path& folder,
                  const SaveModelOptions& options = {});
  /// Collective. Writes the model's LoRA adapters alone, as a folder that PEFT loads.
  void save_lora(ModuleRef model, const std::filesystem::path& folder);
  /// Collective. Writes what `torch::save(model, file)` would in one process, for `torch::load`.
  /// Rank 0 holds the whole model in the CPU's memory meanwhile.
  void save_archive(ModuleRef model, const std::filesystem::path& file);
  /// Collective. The same for a prepared optimizer.
  void save_archive(torch::optim::Optimizer& prepared, const std::filesystem::path& file);
  /// Collective. Adds a checkpoint to the folder, and returns its path. It has all that is prepared
  /// or registered, and the random generators. Call it between accumulation windows.
  std::filesystem::path save_state(const std::filesystem::path& folder,
                                   const SaveStateOptions& options = {});
  /// Collective. Completes an asynchronous save, if there is one.
  void wait_for_save();
  /// Collective. Loads one checkpoint, or the newest in a folder that is not damaged, into what is
  /// prepared and registered. Returns its step. If it does not fit, nothing changes.
  std::uint64_t load_state(const std::filesystem::path& path, const LoadStateOptions& options = {});
  /// Collective. The same, but a path with no checkpoint is no error.
  std::optional<std::uint64_t> load_state_if_any(const std::filesystem::path& path,
                                                 const LoadStateOptions& options = {});
  /// Adds something to the checkpoints, on all ranks alike. It must live for as long as they are
  /// saved or loaded. Its tensors come back on the CPU.
  template <Stateful Object>
  void register_for_checkpointing(const std::string& name, Object& object,
                                  const RegisterOptions& options = {}) {
    register_for_checkpointing(
        name, [&object] { return TensorMap(object.state_dict()); },
        [&object](const TensorMap& state) { object.load_state_dict(state); }, options);
  }
  /// The same for state that two functions read and set.
  void register_for_checkpointing(const std::string& name, std::function<TensorMap()> get,
                                  std::function<void(const TensorMap&)> set,
                                  const RegisterOptions& options = {});
  /// Collective. Whether any rank has had SIGTERM, SIGINT or SIGUSR1, which no longer end the
  /// process once this has been called, or an elastic job wants to change its size. It says so
  /// once, and only between accumulation windows.
  bool preempted();

  /// Collective. Lets go of all that was prepared or registered. Those models cannot train on.
  void free_memory();

 private:
  std::shared_ptr<detail::Training> training_;
  std::unique_ptr<detail::CheckpointManager> checkpoints_;
  std::unique_ptr<detail::Profile> profile_;
};

}  // namespace muster
