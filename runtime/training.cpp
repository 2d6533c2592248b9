#include "runtime/training.h"

#include <c10/util/ScopeExit.h>

#include "core/text.h"
#include "core/torch/autocast.h"
#include "core/trace.h"
#include "runtime/data/loop_position.h"
#include "runtime/ranks/those_alive.h"
#include "runtime/training_settings.h"
#include "settings/fail.h"

namespace muster::detail {
namespace {

template <typename Function>
std::shared_ptr<void> at_scope_end(Function function) {
  return {nullptr, [function = std::move(function)](void* /*unused*/) { function(); }};
}

/// Modules have no hook round `forward`, so autocast stays on while any result of this lives.
std::shared_ptr<void> autocast_this_thread(c10::DeviceType device, at::ScalarType dtype) {
  thread_local std::weak_ptr<void> present;
  std::shared_ptr<void> held = present.lock();
  if (!held) {
    present = held = at_scope_end([device] { core::set_autocast_type(device, std::nullopt); });
  }
  core::set_autocast_type(device, dtype);
  return held;
}

}  // namespace

Training::Training(Job& job, const AcceleratorOptions& options)
    : options_(options),
      models_(job, settings_with(job, options)),
      window_(*job.communicator, settings().gradient_accumulation_steps) {
  if (settings().mixed_precision == Precision::kFp16) scaler_.emplace(options.loss_scale);
  models_.watch_optimizers([this] {
    Optimizers alike;
    for (const auto& record : optimizers()) {
      if (!record->has_own_state) alike.push_back(&record->optimizer);
    }
    return alike;
  });
}

void Training::add_model(const torch::nn::Module& module, const PrepareOptions& options) {
  const c10::DeviceType device = models_.communicator().device().type();
  {
    const core::AutocastScope full_precision(device, std::nullopt);
    models_.add(module, options);
  }
  checkpointing_.add(module.parameters());
  input_.add_model(module.parameters());
  apply_sync();
  if (const auto dtype = compute_type(settings()); dtype && options_.autocast_after_prepare) {
    thread_autocast_ = autocast_this_thread(device, *dtype);
  }
}

std::shared_ptr<OptimizerRecord> Training::record_of(torch::optim::Optimizer& optimizer) {
  std::erase_if(optimizers_, [](const auto& record) { return record.expired(); });
  for (const auto& record : optimizers()) {
    if (&record->optimizer == &optimizer) return record;
  }
  auto record = std::make_shared<OptimizerRecord>(optimizer);
  if (window_.is_open()) record->zeroing.open_window({.gradients = moment_for(*record).gradients});
  optimizers_.push_back(record);
  return record;
}

std::shared_ptr<SchedulerRecord> Training::record_of(const SchedulerRecord& scheduler) {
  std::erase_if(schedulers_, [](const auto& record) { return record.expired(); });
  for (const auto& record : schedulers()) {
    if (record->scheduler == scheduler.scheduler && record->plateau == scheduler.plateau) {
      return record;
    }
  }
  auto record = std::make_shared<SchedulerRecord>(scheduler);
  schedulers_.push_back(record);
  return record;
}

std::vector<std::shared_ptr<OptimizerRecord>> Training::optimizers() const {
  return those_alive(optimizers_);
}
std::vector<std::shared_ptr<SchedulerRecord>> Training::schedulers() const {
  return those_alive(schedulers_);
}

std::uint64_t Training::steps() const {
  std::uint64_t most = 0;
  for (const auto& record : optimizers()) most = std::max(most, record->steps);
  return most;
}

void Training::clear() {
  checkpointing_.clear();
  models_.clear();
  optimizers_.clear();
  schedulers_.clear();
  thread_autocast_.reset();
  window_.abandon();
  input_.clear();
}

void Training::backward(const at::Tensor& loss, bool retain_graph) {
  const core::Traced traced(core::Activity::kBackward, "backward");
  const core::AutocastScope full_precision(models_.communicator().device().type(), std::nullopt);
  const double in_window = batch_ ? batch_->loss_factor : plain_loss_factor();
  const double factor = in_window * input_.start_backward(batch_.has_value());
  const double scale = scaler_ ? scaler_->scale() : 1;
  apply_sync();
  core::GradientFactor& hooks = models_.gradient_factor();
  const auto restore = c10::make_scope_exit([&, outer = hooks.get()] {
    hooks.set(outer);
    gradients_accounted_for_ = hooks.seen();
  });
  // A batch of no weight may have a loss that is no number, which a factor of 0 would not cancel.
  hooks.set(factor == 0 ? 0 : 1 / scale);
  const bool is_as_given = factor == 0 || factor * scale == 1;
  models_.backward(is_as_given ? loss : loss * (factor * scale), retain_graph);
  ++backward_calls_;
  has_kept_back_ |= no_sync_depth_ > 0;
  if (window_.is_open()) gradients_in_window_ = models_.count_gradients();
}

double Training::plain_loss_factor() {
  if (window_.is_open()) {
    fail(
        "backward() was called outside accumulate(), after {} of a window's {} batches; call it "
        "while the result of accumulate() lives, or call end_accumulation() first",
        window_.batches(), window_.steps());
  }
  start_window();
  return 1;
}

void Training::start_window() {
  gradients_in_window_ = 0;
  for (const auto& record : optimizers()) record->zeroing.start_afresh();
}

void Training::require_window_intact() const {
  if (models_.count_gradients() >= gradients_in_window_) return;
  fail(
      "gradients were cleared after {} of a window's {} batches. Step and clear through the "
      "optimizer that Accelerator::prepare returns, which waits for the window's end",
      window_.batches(), window_.steps());
}

std::shared_ptr<void> Training::accumulate(std::optional<double> weight) {
  if (batch_) {
    fail("accumulate() was called while its last result still lives; use one for each batch");
  }
  window_.is_open() ? require_window_intact() : start_window();
  const std::optional<LoopPosition> loop = training_loop();
  weight = input_.start_batch(weight);
  const Window::Factors factors =
      window_.add_batch(weight, options_.sync_with_dataloader && loop && loop->is_last);
  if (factors.for_earlier_gradients != 1) models_.scale_gradients(factors.for_earlier_gradients);
  if (window_.is_open() && window_.batches() == 1) {
    for (const auto& record : optimizers()) record->zeroing.open_window(moment_for(*record));
  }

  has_accumulated_ = true;
  batch_ = {factors.for_loss, passes()};
  // For a program that calls `loss.backward()` itself.
  models_.gradient_factor().set(factors.for_loss);
  gradients_accounted_for_ = models_.gradient_factor().seen();
  apply_sync();
  return at_scope_end([self = shared_from_this()] { self->end_batch(); });
}

void Training::end_batch() {
  batch_.reset();
  models_.gradient_factor().set(1);
  gradients_accounted_for_ = models_.gradient_factor().seen();
  gradients_in_window_ = std::max(gradients_in_window_, models_.count_gradients());
  apply_sync();
}

void Training::end_accumulation() {
  if (!window_.is_open()) return;
  require_window_intact();
  const double correction = window_.close();
  models_.scale_gradients(correction);
  if (batch_) {
    batch_->loss_factor *= correction;
    models_.gradient_factor().set(batch_->loss_factor);
  }
  apply_sync();
}

std::shared_ptr<void> Training::no_sync() {
  ++no_sync_depth_;
  apply_sync();
  return at_scope_end([self = shared_from_this()] {
    --self->no_sync_depth_;
    self->has_kept_back_ |= self->passes() != self->passes_at_use_;
    self->apply_sync();
  });
}

void Training::apply_sync(bool forced) {
  using When = core::Sync::When;
  When when = When::kNow;
  if (batch_ && window_.is_open() && options_.sync_each_batch != true) {
    when = options_.sync_each_batch ? When::kLater : When::kLaterIfFree;
  }
  if (no_sync_depth_ > 0) when = When::kLater;
  models_.set_sync({.when = forced ? When::kNow : when,
                    .replicas_stay_apart = local_sgd_steps_ > 0,
                    .is_inside_window = window_.is_open(),
                    .loss_scale = scaler_ ? scaler_->scale() : 1});
}

void Training::local_sgd(int steps, const std::function<void()>& body) {
  if (steps < 1) fail("local_sgd() was given {} steps; it needs 1 or more", steps);
  if (local_sgd_steps_ > 0) fail("local_sgd() was called inside local_sgd()");
  const auto groups = models_.shard_groups();
  if (groups && groups->size > 1 && groups->size == models_.communicator().size() &&
      !std::exchange(has_mentioned_local_sgd_, true) && models_.communicator().rank() == 0) {
    core::notice(
        "all ranks share one replica of the model, so Local SGD has no effect; it needs DDP or "
        "hybrid sharding");
  }
  {
    const auto restore = c10::make_scope_exit([&] {
      local_sgd_steps_ = 0;
      apply_sync();
    });
    local_sgd_steps_ = steps;
    apply_sync();
    body();
  }
  models_.average_replicas();
}

Zeroing::Moment Training::moment_for(const OptimizerRecord& record) const {
  Zeroing::Moment now{.window_is_open = window_.is_open(),
                      .is_in_batch = batch_.has_value(),
                      .batch_has_pass = batch_ && batch_->passes_before != passes(),
                      .passes = passes()};
  if (window_.steps() == 1) return now;
  for (const torch::optim::OptimizerParamGroup& group : record.optimizer.param_groups()) {
    for (const at::Tensor& trained : group.params()) {
      now.gradients += models_.gradients_seen(trained);
    }
  }
  return now;
}

void Training::note_use_of_gradients() {
  has_kept_back_ = false;
  passes_at_use_ = passes();
}

void Training::before_save() {
  models_.before_save(/*with_optimizers=*/true);
  if (!window_.is_open() && passes() != passes_at_use_ && models_.count_gradients() > 0) {
    core::notice(
        "save_state() was called between a backward pass and its step. A checkpoint has no "
        "gradients, so a resumed run would lack these; save after the step");
  }
}

void Training::complete_gradients() {
  if (const auto loop = training_loop();
      !batch_ && loop && loop->is_joined &&
      models_.gradient_factor().seen() != gradients_accounted_for_) {
    fail(
        "in a loop over join_uneven_inputs(), call Accelerator::backward and not the loss's own, "
        "which would count the batches that only fill a gap");
  }
  const auto restore = c10::make_scope_exit([&] { apply_sync(); });
  apply_sync(/*forced=*/true);
  models_.share_unsynced();
}

void Training::note_step(OptimizerRecord& record) {
  ++record.steps;
  input_.note_step();
  if (!std::exchange(has_stepped_, true) && models_.communicator().rank() == 0) {
    mention_unused_settings();
  }
  record.has_own_state |= local_sgd_steps_ > 0;
  const auto interval = static_cast<std::uint64_t>(std::max(local_sgd_steps_, 1));
  if (record.has_own_state && record.steps % interval == 0) models_.average_replicas();
  if (after_step_) after_step_();
}

void Training::note_load() {
  note_use_of_gradients();
  window_.abandon();
  apply_sync();
  const std::vector<at::Tensor> trained = models_.trained_tensors();
  for (const at::Tensor& tensor : trained) {
    tensor.mutable_grad().reset();
    models_.clear_unsynced(tensor);
  }
  models_.settle_gradients();
  models_.note_step(trained);
}

void Training::mention_unused_settings() const {
  if (window_.steps() > 1 && !has_accumulated_) {
    core::notice(fmt::format(
        "gradient_accumulation_steps is {}, but this program takes a step without having called "
        "Accelerator::accumulate, so it has no effect",
        window_.steps()));
  }
  if (settings().fsdp_offload_params && models_.communicator().device().is_cpu()) {
    core::notice("fsdp_offload_params has no effect: the ranks train on the CPU already");
  }
  if (checkpointing_.is_unused()) {
    core::notice(
        "activation checkpointing is switched on, but the model calls no block through "
        "muster::maybe_checkpoint, so it has no effect");
  }
}

}  // namespace muster::detail
