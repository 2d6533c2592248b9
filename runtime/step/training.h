#pragma once

#include <muster/accelerator_options.h>

#include <thread>
#include <unordered_set>

#include "core/autograd/engine.h"
#include "core/autograd/gradient_guard.h"
#include "runtime/data/training_input.h"
#include "runtime/models/late_tensors.h"
#include "runtime/models/prepared_models.h"
#include "runtime/optim/early_steps.h"
#include "runtime/optim/own_gradients.h"
#include "runtime/optim/registry.h"
#include "runtime/optim/unseen_updates.h"
#include "runtime/precision/loss_scaler.h"
#include "runtime/replicas/stragglers.h"
#include "runtime/step/checkpointing_switch.h"
#include "runtime/step/window_weights.h"

namespace muster::detail {

/// The state of one accelerator's training: where it stands in an accumulation window, and what
/// that and the precision mean for each backward pass and step.
class Training : public std::enable_shared_from_this<Training> {
 public:
  Training(Job& job, const AcceleratorOptions& options);
  Training(const Training&) = delete;
  Training& operator=(const Training&) = delete;
  ~Training();

  PreparedModels& models() { return models_; }
  const Settings& settings() const { return models_.settings(); }
  const StepState& state() const { return state_; }
  /// Null unless the precision is fp16.
  LossScaler* scaler() { return scaler_ ? &*scaler_ : nullptr; }

  StateStore& state_store() { return state_store_; }

  /// Collective.
  void add_model(ModuleRef model, const PrepareOptions& options,
                 const StagePlacement& placement = {});
  /// Collective. For tensors that an optimizer has, and no prepared model.
  void add_loose(const std::vector<at::Tensor>& tensors);
  /// Collective. For a list of the program's own, which it may change between steps.
  void add_list(std::vector<at::Tensor>& tensors);
  /// Collective if a list has changed. Prepares its new tensors, and lets go of the old.
  void follow_lists();
  /// Collective. For a checkpoint: gives the tensors of the lists the shapes that `shape_of` has
  /// for their places in the catalogue and names. The result undoes that.
  using ShapeOf =
      std::function<std::optional<std::vector<std::int64_t>>(std::size_t, const std::string&)>;
  std::function<void()> reshape_lists(const ShapeOf& shape_of);
  Registry& registry() { return registry_; }
  // The prepared ones.
  std::vector<std::shared_ptr<OptimizerRecord>> optimizers() const {
    return registry_.optimizers();
  }
  std::vector<std::shared_ptr<SchedulerRecord>> schedulers() const {
    return registry_.schedulers();
  }
  std::uint64_t steps() const { return registry_.steps(); }
  /// For an optimizer that is first heard of while a window is under way.
  void join_window(OptimizerRecord& record) const;
  void clear();

  // As in `Accelerator`.
  void backward(const at::Tensor& loss, bool retain_graph);
  /// Makes one pass of all that `run` makes through `core::take_backward`, for losses that are
  /// multiplied by its argument.
  void backward_in_parts(std::optional<double> weight, const std::function<void(double)>& run);
  std::shared_ptr<void> accumulate(std::optional<double> weight);
  void end_accumulation();
  std::shared_ptr<void> no_sync();
  void local_sgd(int steps, const std::function<void()>& body);
  int tell_window_steps();
  void set_window_steps(int steps) { state_.set_window_steps(steps); }

  /// While the result lives, no backward pass steps.
  std::shared_ptr<void> no_early_steps();
  /// Before any weight changes: takes the disk's room for all state, that optimizer's included.
  void reserve_state(const OptimizerRecord& record);
  /// For its `Zeroing`.
  std::uint64_t gradients_seen_by(const OptimizerRecord& record) const;
  /// An optimizer has been asked to step, or to clear the gradients of these tensors.
  void note_use_of_gradients(const std::vector<at::Tensor>& trained);
  /// For each call of `step`. Throws if the program has made the gradients of a window by itself.
  void refuse_own_gradients() const;
  /// For a step with no closure. Throws if its gradients have not been accumulated as is set.
  void before_update();
  /// Throws if the weights were updated since the last pass, and a setting was left out by that.
  void refuse_unseen_update();
  /// The same before a model's gradients are cleared, if the program has made those by itself.
  void before_model_is_cleared();
  /// Collective. Throws if a checkpoint would lack something.
  void before_save();
  /// Collective.
  void before_load();
  /// Collective. Shares what backward passes have kept back, for a step or for clipping.
  void complete_gradients();
  /// Collective.
  void note_step(OptimizerRecord& record);
  /// It may be collective.
  void call_after_steps(std::function<void()> function) { after_step_ = std::move(function); }
  /// Collective. The weights have been replaced, so gradients and an open window mean nothing now.
  void note_load();

 private:
  /// Of the latest `accumulate`.
  struct Batch {
    double loss_factor = 1;
    std::unordered_set<const void*> gradients_before{};
  };

  struct List {
    std::vector<at::Tensor>* tensors;
    /// In the catalogue.
    std::size_t place;
    /// From `list_as_prepared`.
    std::shared_ptr<void> listing{};
  };

  void take_in_model(std::size_t place);
  /// Collective.
  void replace_list(List& list, const std::vector<at::Tensor>& tensors);
  void set_autocast(std::optional<at::ScalarType> dtype) const;
  /// Returns false for a pass that is none of this accelerator's business.
  bool take_pass(const core::BackwardCall& call);
  void run_pass(const core::BackwardCall& call, const std::vector<at::Tensor>& strays);
  /// For `torch::autograd::grad` of some prepared parameters.
  void before_own_gradients(const core::BackwardCall& call, const std::vector<at::Tensor>& strays);
  void start_probe(bool for_own_gradients);
  void refuse_trained_strays(const std::vector<at::Tensor>& strays);
  /// Collective. For groups that were added to an optimizer since its last call.
  void adopt_new_groups();
  /// Collective if the gradients are due to be shared, and are not yet.
  void share_for_reading(bool are_own);
  void guard_gradients();
  void start_window();
  /// Rescales what the window has collected.
  void correct_window(double factor);
  void end_batch();
  void require_window_intact() const;
  /// Whether the pass that is about to run is all that the next step will have.
  bool may_step_early() const;
  /// For a pass outside `accumulate`.
  double plain_loss_factor();
  void apply_sync(bool forced = false, core::EarlyStep* early_step = nullptr);
  void mention_unused_settings() const;
  void mention_plain_state(const OptimizerRecord& record) const;

  AcceleratorOptions options_;
  PreparedModels models_;
  CheckpointingSwitch checkpointing_{models_.settings().activation_checkpointing};
  StepState state_{settings().gradient_accumulation_steps,
                   [this] { return backward_calls_ + models_.gradient_factor().seen(); }};
  WindowWeights window_weights_{models_.process_group()};
  TrainingInput input_{models_.data_parallel()};
  Stragglers stragglers_{models_.job()};
  std::optional<LossScaler> scaler_;
  Registry registry_;
  StateStore state_store_{settings()};
  EarlySteps early_steps_{models_, state_store_};
  int early_step_bans_ = 0;
  std::function<void()> after_step_;
  core::BackwardWatcher watcher_;
  std::optional<core::GradientGuard> guard_;
  std::optional<WeightProbe> probe_;
  /// Whether that dates from `before_own_gradients`, and not from a backward pass.
  bool probes_own_gradients_ = false;
  StrayLeaves strays_;
  /// For `strays_`.
  std::uint64_t stray_time_ = 0;
  LateTensors late_tensors_;
  /// What stands for each TorchScript module.
  std::vector<std::shared_ptr<torch::nn::Module>> mirrors_;
  std::vector<List> lists_;
  std::thread::id thread_ = std::this_thread::get_id();
  OwnGradients own_gradients_{models_, [this](bool are_own) { share_for_reading(are_own); }};

  Batch batch_;
  /// 0 outside Local SGD.
  int local_sgd_steps_ = 0;
  bool has_told_window_steps_ = false;
  /// Inside `backward_in_parts`.
  bool is_in_parts_ = false;
  /// What its loss is the mean of, by which the replicas are weighted.
  std::optional<double> weight_of_parts_;
  /// Of all optimizers together.
  std::uint64_t steps_taken_ = 0;
  bool has_mentioned_local_sgd_ = false;
  std::uint64_t backward_calls_ = 0;
  /// `GradientFactor::seen` when the last batch or `backward` ended.
  std::uint64_t gradients_accounted_for_ = 0;
  /// The trained tensors whose gradients the window has collected, and no step has used.
  std::vector<at::Tensor> in_window_;
};

}  // namespace muster::detail
