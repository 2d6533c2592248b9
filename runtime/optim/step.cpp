#include "runtime/optim/step.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/scalar_tensor.h>
#include <muster/optimizer.h>

#include "base/fail.h"
#include "core/layout/shard_gradients.h"
#include "core/mixed_seed.h"
#include "core/torch/autocast.h"
#include "core/torch/default_generators.h"
#include "runtime/data/loader.h"
#include "runtime/optim/fused_step.h"
#include "runtime/optim/groups.h"
#include "runtime/optim/own_call.h"
#include "runtime/step/clipping.h"
#include "runtime/step/gradient_kernels.h"

namespace muster::detail {
namespace {

using LossClosure = torch::optim::Optimizer::LossClosure;

std::vector<at::Tensor> having_gradients(const OptimizerRecord& record) {
  std::vector<at::Tensor> found;
  std::ranges::copy_if(record.trained, std::back_inserter(found),
                       [](const at::Tensor& trained) { return trained.grad().defined(); });
  return found;
}

/// Collective. Makes the gradients those that the step is to use, but for the clipping that it
/// returns.
std::optional<NormClip> finish_gradients(Training& training, const OptimizerRecord& record) {
  training.complete_gradients();
  const double limit = training.settings().gradient_clipping;
  if (limit <= 0 || training.state().window_is_open()) return std::nullopt;
  return NormClip(training.models(), having_gradients(record), limit, /*norm_type=*/2);
}

/// Collective. The norm that clipping has taken saves it a pass over the gradients.
bool overflows(Training& training, const OptimizerRecord& record,
               const std::optional<NormClip>& clip) {
  if (training.scaler() == nullptr) return false;
  const PreparedModels& models = training.models();
  const c10::NoGradGuard no_grad;
  std::vector<at::Tensor> gradients = having_gradients(record);
  for (at::Tensor& tensor : gradients) tensor = tensor.grad();
  const at::Tensor norm =
      clip ? clip->norm() : norm_power(gradients, /*norm_type=*/2, models.optimizer_device());
  return !training.scaler()->admit(models.process_group(), norm, training.state().passes());
}

/// Clips the gradients in any case, and returns whether it has taken a fused step too.
bool clip_and_try_fused_step(const Settings& settings, torch::optim::Optimizer& optimizer,
                             const std::optional<NormClip>& clip) {
  if (clip) {
    const at::Tensor grad_scale = settings.fused_optimizer ? clip->as_grad_scale() : at::Tensor();
    if (grad_scale.defined() && try_fused_step(optimizer, grad_scale)) return true;
    clip->apply();
  }
  return settings.fused_optimizer && try_fused_step(optimizer);
}

/// Collective. For an optimizer that adds noise: all replicas must draw the same, and the shards of
/// one must not.
std::uint64_t seed_of_step(const PreparedModels& models, const OptimizerRecord& record) {
  core::ProcessGroup& process_group = models.process_group();
  const std::uint64_t own = at::detail::getDefaultCPUGenerator().current_seed();
  const at::Tensor first =
      at::scalar_tensor(process_group.rank() == 0 ? static_cast<std::int64_t>(own) : 0, at::kLong);
  process_group.run(core::all_reduce("seeding a step", first, Reduction::kSum).between_hosts());
  int part = 0;
  for (const auto& group : record.optimizer.param_groups()) {
    for (const at::Tensor& stepped : group.params()) {
      if (models.is_shard(stepped)) part = std::max(part, models.holders_of(stepped)->rank());
    }
  }
  return core::mixed_seed({static_cast<std::uint64_t>(first.item<std::int64_t>()), record.steps,
                           record.trained.size(), static_cast<std::uint64_t>(part)});
}

/// For state that the settings keep in a form of their own.
at::Tensor step_on_kept_state(Training& training, const OptimizerRecord& record,
                              const std::optional<NormClip>& clip, const LossClosure& closure) {
  at::Tensor loss;
  if (closure) {
    const c10::AutoGradMode with_gradients(true);
    loss = closure();
  }
  if (clip) clip->apply();
  step_each_tensor(training.models(), training.state_store(), record);
  return loss;
}

/// Collective. A closure does its own clipping.
at::Tensor update_weights(Training& training, const OptimizerRecord& record, const Update& update,
                          const std::optional<NormClip>& clip, const LossClosure& closure) {
  PreparedModels& models = training.models();
  const core::AutocastScope full_precision(models.process_group().device().type(), std::nullopt);
  const OwnCall own_call;
  at::Tensor loss;
  if (!training.state_store().is_plain() && can_step_in_parts(record.optimizer)) {
    loss = step_on_kept_state(training, record, clip, closure);
  } else if (closure || !clip_and_try_fused_step(models.settings(), record.optimizer, clip)) {
    std::optional<core::Generators> generators;
    std::optional<core::GeneratorScope> common_draws;
    if (record.is_custom && !record.has_own_state && !closure &&
        models.process_group().size() > 1) {
      common_draws.emplace(generators.emplace(seed_of_step(models, record)));
    }
    loss = step_on_shards(models, record.optimizer, update, closure);
    if (record.is_custom) models.settle_writes_on_request();
  }
  return loss;
}

LossClosure shared_closure(Training& training, const OptimizerRecord& record,
                           const LossClosure& closure) {
  if (training.scaler() != nullptr || training.state().window_is_open()) {
    fail(
        "a step with a closure works neither under fp16 nor in the middle of an accumulation "
        "window; use bf16, and accumulate inside the closure");
  }
  core::ProcessGroup& process_group = training.models().process_group();
  const c10::DeviceType device = process_group.device().type();
  return [&, device, state = core::AutocastState::of_this_thread(device)] {
    const core::AutocastScope as_outside(device, state);
    const OwnCall programs_call(false);
    const std::shared_ptr<void> steps_later = training.no_early_steps();
    at::Tensor loss = closure();
    if (const auto clip = finish_gradients(training, record)) clip->apply();
    if (!loss.defined() || process_group.size() == 1) return loss;
    loss = loss.detach().clone(at::MemoryFormat::Contiguous);
    process_group.run(core::all_reduce("averaging a closure's loss", loss, Reduction::kMean));
    return loss;
  };
}

void clear_gradients(PreparedModels& models, const std::vector<at::Tensor>& trained,
                     bool set_to_none) {
  models.settle_gradients();
  for (const at::Tensor& tensor : trained) {
    at::Tensor& gradient = tensor.mutable_grad();
    if (set_to_none) gradient.reset();
    if (const auto spent = core::SpentGradient::of(gradient)) {
      spent->zero();
    } else if (gradient.defined()) {
      const core::NoInterception own_operators;
      if (gradient.requires_grad()) gradient = gradient.detach();
      gradient.zero_();
    }
    if (models.knows(tensor)) models.clear_unsynced(tensor);
  }
  models.settle_gradients();
}

void ask_to_clear(Training& training, OptimizerRecord& record, bool set_to_none) {
  if (record.is_custom && record.step_calls == 0) training.refuse_unseen_update();
  refuse_to_discard_early_steps(record);
  const auto clear = [&models = training.models(), trained = record.trained, set_to_none] {
    clear_gradients(models, trained, set_to_none);
  };
  record.zeroing.ask(clear, training.state(), training.gradients_seen_by(record));
  training.note_use_of_gradients(record.trained);
}

}  // namespace

at::Tensor step_optimizer(Training& training, OptimizerRecord& record, const Update& update,
                          const LossClosure& closure) {
  const LossClosure shared = closure ? shared_closure(training, record, closure) : nullptr;
  adopt_parameters(training, record);
  training.refuse_own_gradients();
  ++record.step_calls;
  record.zeroing.before_step(training.state(), training.gradients_seen_by(record));
  if (training.state().window_is_open()) return {};
  if (!closure) training.before_update();
  const core::Traced traced(core::Activity::kOptimizer, "optimizer step");
  training.note_use_of_gradients(record.trained);
  Loader::note_step(training.models().job());
  training.models().settle_held();
  const auto clip = closure ? std::nullopt : finish_gradients(training, record);
  record.was_skipped = overflows(training, record, clip);
  if (record.was_skipped) return {};
  training.reserve_state(record);
  std::shared_ptr<void> hidden = hide_early_steps(record);
  at::Tensor loss = update_weights(training, record, update, clip, shared);
  hidden.reset();
  // Neither the fused kernels nor a step through `data()` tell autograd, or FSDP, of the change.
  training.models().note_step(having_gradients(record));
  training.note_use_of_gradients(record.trained);  // A closure has made new ones.
  training.note_step(record);
  return loss;
}

void zero_gradients(Training& training, OptimizerRecord& record, bool set_to_none) {
  adopt_parameters(training, record);
  ask_to_clear(training, record, set_to_none);
}

bool zero_through_optimizers(Training& training, const std::vector<at::Tensor>& parameters,
                             bool set_to_none) {
  training.before_model_is_cleared();
  if (training.state().window_steps() == 1) return false;
  const PreparedModels& models = training.models();
  std::unordered_set<const void*> given;
  for (const at::Tensor& parameter : parameters) {
    if (models.knows(parameter)) {
      given.insert(models.trained_tensor(parameter).unsafeGetTensorImpl());
    }
  }
  const auto is_given = [&](const at::Tensor& trained) {
    return given.contains(trained.unsafeGetTensorImpl());
  };
  std::unordered_set<const void*> covered;
  for (const auto& record : training.registry().all_optimizers()) {
    if (!std::ranges::all_of(record->trained, is_given)) continue;
    ask_to_clear(training, *record, set_to_none);
    for (const at::Tensor& trained : record->trained) covered.insert(trained.unsafeGetTensorImpl());
  }
  if (covered.empty()) return false;
  std::vector<at::Tensor> rest;
  for (const at::Tensor& parameter : parameters) {
    const at::Tensor trained =
        models.knows(parameter) ? models.trained_tensor(parameter) : parameter;
    if (!covered.contains(trained.unsafeGetTensorImpl())) rest.push_back(trained);
  }
  // If the window needs one of these, its next pass finds that out.
  clear_gradients(training.models(), rest, set_to_none);
  return true;
}

bool takes_its_turn(Training& training, SchedulerRecord& scheduler,
                    const OptimizerRecord& optimizer) {
  const bool has_new_pass =
      std::exchange(scheduler.passes_seen, training.state().passes()) != training.state().passes();
  const bool has_new_call =
      std::exchange(scheduler.step_calls_seen, optimizer.step_calls) != optimizer.step_calls;
  if (optimizer.steps > scheduler.steps_seen) {
    scheduler.steps_seen = optimizer.steps;
    scheduler.has_advanced = true;
  } else if (has_new_pass || has_new_call) {
    scheduler.has_advanced =
        !training.state().awaits_batch() && !(has_new_call && optimizer.was_skipped);
    // It is called ahead of its optimizer, whose coming step must not count again.
    if (scheduler.has_advanced && training.state().has_unspent_pass()) {
      scheduler.steps_seen = optimizer.steps + 1;
    }
  } else if (!training.state().awaits_batch()) {
    scheduler.has_advanced = true;
  }
  return scheduler.has_advanced;
}

float shared_metric(core::ProcessGroup& ranks, float metric) {
  const at::Tensor mean = at::scalar_tensor(metric, at::kDouble);
  ranks.run(core::all_reduce("averaging a scheduler's metric", mean, Reduction::kMean));
  return mean.item<float>();
}

}  // namespace muster::detail
