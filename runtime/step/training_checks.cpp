// The habits that Training cannot make right, and refuses.

#include "base/fail.h"
#include "core/comm/agreement.h"
#include "core/text.h"
#include "runtime/optim/optimizer_fields.h"
#include "runtime/optim/owners.h"
#include "runtime/step/training.h"

namespace muster::detail {

void Training::refuse_unseen_update() {
  const std::optional<WeightProbe> probe = std::exchange(probe_, std::nullopt);
  if (!probe || !probe->sees_change()) return;
  // An inner loop may change the weights by what `grad` returns, and assign no gradient.
  if (probes_own_gradients_ && models_.with_gradients().empty()) return;
  const char* left_out = probes_own_gradients_ ? "the averaging of assigned gradients"
                                               : "the check for an fp16 overflow";
  if (settings().gradient_clipping > 0) left_out = "gradient_clipping";
  if (state_.window_steps() > 1) left_out = "gradient accumulation";
  fail(
      "the weights were updated by hand, or by a direct step() of an optimizer of the program's "
      "own, which leaves out {}; pass the optimizer to Accelerator::prepare, and step what that "
      "returns",
      left_out);
}

void Training::before_model_is_cleared() {
  if (probes_own_gradients_ && probe_ && probe_->sees_change()) refuse_unseen_update();
}

void Training::refuse_trained_strays(const std::vector<at::Tensor>& strays) {
  const bool has_settings =
      state_.window_steps() > 1 || scaler_ || settings().gradient_clipping > 0;
  if (state_.is_under_no_sync() || local_sgd_steps_ > 0) return;
  // With no steps to go by, an attack on an input looks like training, but for its optimizer.
  const bool has_steps = !registry_.all_optimizers().empty();
  if (!has_steps) ++stray_time_;
  // On one rank with no such setting, they matter only to a checkpoint.
  const bool needs_optimizer = !has_steps || (models_.process_group().size() == 1 && !has_settings);
  std::vector<at::Tensor> watched = strays;
  std::erase_if(watched, [&](const at::Tensor& leaf) {
    return owner_of(leaf) != nullptr || (needs_optimizer && !has_unmet_optimizer(leaf));
  });
  for (const at::Tensor& tensor : strays_.note(watched, stray_time_)) {
    const bool lacks_setting = has_settings && has_unmet_optimizer(tensor);
    if (!lacks_setting && is_same_on_all_ranks(models_.process_group(), tensor)) continue;
    fail(
        "a tensor of shape {} is being trained, but is in no prepared model or optimizer, so its "
        "gradient is not shared, accumulated, clipped or checked for overflow; pass its optimizer "
        "to Accelerator::prepare. If each rank is to have its own, make the passes under "
        "no_sync(), or give the model a new detach().requires_grad_() of it each time",
        core::shape_text(tensor.sizes()));
  }
}

void Training::refuse_own_gradients() const {
  if (state_.window_steps() == 1 || !state_.is_in_batch() || state_.batch_has_pass()) return;
  const auto is_old = [&](const at::Tensor& gradient) {
    return batch_.gradients_before.contains(gradient.unsafeGetTensorImpl());
  };
  if (std::ranges::all_of(models_.shown_gradients(), is_old)) return;
  fail(
      "gradients were assigned in a batch that had no backward pass, and cannot be accumulated; "
      "call backward() on the sum of each parameter times its gradient instead");
}

void Training::before_update() {
  if (state_.awaits_batch()) require_window_intact();
  guard_.reset();
  if (state_.window_steps() == 1 || state_.has_had_batch()) return;
  // A program that has read the setting may add up that many passes by itself.
  if (has_told_window_steps_ && std::cmp_greater_equal(backward_calls_, state_.window_steps())) {
    return;
  }
  fail(
      "gradient_accumulation_steps is {}, but the program takes a step without having called "
      "Accelerator::accumulate; hold its result round each batch, or leave the setting at 1",
      state_.window_steps());
}

void Training::require_window_intact() const {
  const auto is_there = [&](const at::Tensor& trained) {
    const at::Tensor& gradient = models_.parameter_of(trained).grad();
    return gradient.defined() && (!guard_ || core::GradientGuard::covers(gradient));
  };
  if (std::ranges::all_of(in_window_, is_there)) return;
  fail(
      "gradients were cleared or replaced after {} of a window's {} batches. Clear them through "
      "the optimizer's zero_grad(), which waits for the window's end",
      state_.batches(), state_.window_steps());
}

void Training::before_save() {
  before_load();
  if (!state_.window_is_open() && state_.has_unspent_pass() && registry_.sees_all_steps() &&
      !models_.with_gradients().empty()) {
    fail(
        "save_state() was called between a backward pass and its step. A checkpoint has no "
        "gradients, so a resumed run would lack these; save after step() or zero_grad()");
  }
  if (steps_taken_ == 0 && backward_calls_ > 0 && !optimizers().empty() &&
      !registry_.sees_all_steps()) {
    fail(
        "save_state() cannot tell how far training is, because no step has come through the "
        "optimizer that Accelerator::prepare returned; step that, and not the original");
  }
  std::vector<at::Tensor> with_passes = strays_.lasting();
  for (const PreparedModels::Listing& model : models_.catalogue()) {
    std::ranges::copy_if(model.named_tensors.parameters, std::back_inserter(with_passes),
                         [&](const at::Tensor& one) { return models_.gradients_seen(one) > 0; });
  }
  // Ranks may have used different parameters.
  core::SharedFailure failure(models_.process_group(), "looking for what a checkpoint would lack");
  failure.attempt([&] {
    registry_.require_all_prepared(with_passes);
    late_tensors_.require_none(models_);
  });
  failure.raise_if_any();
  models_.before_save(/*with_optimizers=*/true);
}

void Training::mention_plain_state(const OptimizerRecord& record) const {
  const torch::optim::Optimizer& optimizer = record.optimizer;
  if (state_store_.is_plain() || is_stock(typeid(optimizer))) return;
  core::warn(
      fmt::format("{} keeps its state in its own way, so --optimizer-state-dtype and "
                  "--optimizer-state-dir have no effect on it",
                  c10::demangle(typeid(optimizer).name())));
}

void Training::mention_unused_settings() const {
  if (settings().fsdp_step_in_backward && !early_steps_.has_ever_stepped()) {
    core::warn(
        "fsdp_step_in_backward has had no effect: it needs units whose parameters all belong to a "
        "prepared SGD, Adam, AdamW, RMSprop or Adagrad, and one backward pass for each step");
  }
  if (settings().fsdp_offload_params && models_.process_group().device().is_cpu()) {
    core::warn("fsdp_offload_params has no effect: the ranks train on the CPU already");
  }
  // Of a pipeline, this rank sees only its own stages.
  if (checkpointing_.is_unused() && settings().pp_size == 1) {
    core::warn(
        "activation checkpointing is switched on, but the model calls no block through "
        "muster::maybe_checkpoint, so it has no effect");
  }
}

}  // namespace muster::detail
