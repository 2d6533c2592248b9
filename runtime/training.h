#pragma once

#include <muster/accelerator_options.h>
#include <torch/optim/schedulers/lr_scheduler.h>
#include <torch/optim/schedulers/reduce_on_plateau_scheduler.h>

#include "runtime/checkpointing_switch.h"
#include "runtime/data/training_input.h"
#include "runtime/loss_scaler.h"
#include "runtime/prepared_models.h"
#include "runtime/window.h"
#include "runtime/zeroing.h"

namespace muster::detail {

/// What all handles of one prepared optimizer share.
struct OptimizerRecord {
  torch::optim::Optimizer& optimizer;
  std::uint64_t steps = 0;
  bool was_skipped = false;
  Zeroing zeroing{};
  /// After Local SGD its state differs between the replicas, so equal gradients give unequal steps.
  bool has_own_state = false;
};

/// What all handles of one prepared scheduler share. It has one of the two kinds.
struct SchedulerRecord {
  torch::optim::LRScheduler* scheduler = nullptr;
  torch::optim::ReduceLROnPlateauScheduler* plateau = nullptr;
  /// Its optimizer's steps when it last advanced.
  std::uint64_t steps_seen = 0;
};

/// The state of one accelerator's training: where it stands in an accumulation window, and what
/// that and the precision mean for each backward pass and step.
class Training : public std::enable_shared_from_this<Training> {
 public:
  Training(Job& job, const AcceleratorOptions& options);

  PreparedModels& models() { return models_; }
  const Settings& settings() const { return models_.settings(); }
  Window& window() { return window_; }
  /// Null unless the precision is fp16.
  LossScaler* scaler() { return scaler_ ? &*scaler_ : nullptr; }

  /// Collective.
  void add_model(const torch::nn::Module& module, const PrepareOptions& options);
  std::shared_ptr<OptimizerRecord> record_of(torch::optim::Optimizer& optimizer);
  std::shared_ptr<SchedulerRecord> record_of(const SchedulerRecord& scheduler);
  // Those that still have a handle, in the order in which they were prepared.
  std::vector<std::shared_ptr<OptimizerRecord>> optimizers() const;
  std::vector<std::shared_ptr<SchedulerRecord>> schedulers() const;
  /// Those of the optimizer that has taken most.
  std::uint64_t steps() const;
  void clear();

  // As in `Accelerator`.
  void backward(const at::Tensor& loss, bool retain_graph);
  std::shared_ptr<void> accumulate(std::optional<double> weight);
  void end_accumulation();
  std::shared_ptr<void> no_sync();
  void local_sgd(int steps, const std::function<void()>& body);

  /// It grows with each backward pass, be it the loss's own or one that gives this rank nothing.
  std::uint64_t passes() const { return backward_calls_ + models_.gradient_factor().seen(); }
  Zeroing::Moment moment_for(const OptimizerRecord& record) const;
  /// An optimizer has been asked to step, or to clear its gradients.
  void note_use_of_gradients();
  /// Whether gradients are being added up for a step. It is alike on all ranks.
  bool has_unused_gradients() const { return window_.is_open() || has_kept_back_; }
  /// Collective.
  void before_save();
  /// Collective. Shares what backward passes have kept back, for a step or for clipping.
  void complete_gradients();
  /// Collective.
  void note_step(OptimizerRecord& record);
  /// It may be collective.
  void call_after_steps(std::function<void()> function) { after_step_ = std::move(function); }
  /// Collective. The weights have been replaced, so gradients and an open window mean nothing now.
  void note_load();

 private:
  /// The scope of one `accumulate`.
  struct Batch {
    double loss_factor;
    std::uint64_t passes_before;
  };

  void start_window();
  void end_batch();
  void require_window_intact() const;
  /// For a pass outside `accumulate`.
  double plain_loss_factor();
  void apply_sync(bool forced = false);
  void mention_unused_settings() const;

  AcceleratorOptions options_;
  PreparedModels models_;
  CheckpointingSwitch checkpointing_{models_.settings().activation_checkpointing};
  Window window_;
  TrainingInput input_{models_.communicator()};
  std::optional<LossScaler> scaler_;
  std::vector<std::weak_ptr<OptimizerRecord>> optimizers_;
  std::vector<std::weak_ptr<SchedulerRecord>> schedulers_;
  std::function<void()> after_step_;
  std::shared_ptr<void> thread_autocast_;

  std::optional<Batch> batch_;
  int no_sync_depth_ = 0;
  /// 0 outside Local SGD.
  int local_sgd_steps_ = 0;
  bool has_accumulated_ = false;
  bool has_stepped_ = false;
  /// Whether `no_sync` has had a pass since gradients were last used.
  bool has_kept_back_ = false;
  bool has_mentioned_local_sgd_ = false;
  std::uint64_t backward_calls_ = 0;
  std::uint64_t passes_at_use_ = 0;
  /// `GradientFactor::seen` when the last batch or `backward` ended.
  std::uint64_t gradients_accounted_for_ = 0;
  /// How many parameters had a gradient then.
  std::size_t gradients_in_window_ = 0;
};

}  // namespace muster::detail
