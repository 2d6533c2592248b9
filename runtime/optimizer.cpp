#include <ATen/ops/full_like.h>
#include <muster/optimizer.h>
#include <torch/optim/adagrad.h>

#include <unordered_map>

#include "core/text.h"
#include "core/torch/autocast.h"
#include "runtime/clipping.h"
#include "runtime/data/loader.h"
#include "runtime/fused_step.h"
#include "runtime/gradient_kernels.h"
#include "runtime/sharded_step.h"
#include "runtime/training.h"
#include "settings/fail.h"

namespace muster {
namespace {

namespace optim = torch::optim;

/// Adagrad alone makes its state when it is constructed, which may be before the parameter is
/// sharded, has moved to its device or has become a master weight.
void follow_with_state(optim::Optimizer& optimizer, const at::Tensor& parameter,
                       const at::Tensor& trained) {
  auto& states = optimizer.state();
  const auto found = states.find(parameter.unsafeGetTensorImpl());
  if (found == states.end()) return;
  auto* adagrad = dynamic_cast<optim::AdagradParamState*>(found->second.get());
  if (trained.is_same(parameter)) {
    if (adagrad != nullptr) {
      adagrad->sum(adagrad->sum().to(trained.device(), trained.scalar_type()));
    }
    return;
  }
  if (adagrad == nullptr || adagrad->step() != 0) {
    fail(
        "the optimizer has state for whole parameters, which FSDP cannot shard; prepare it before "
        "it takes a step or loads its state");
  }
  const auto& defaults = static_cast<const optim::AdagradOptions&>(optimizer.defaults());
  adagrad->sum(at::full_like(trained, defaults.initial_accumulator_value()));
  auto state = std::move(found->second);
  states.erase(found);
  states[trained.unsafeGetTensorImpl()] = std::move(state);
}

/// Points the groups at what is really trained, each tensor once: LibTorch would step a tied weight
/// as often as it is listed. It runs before each step too, for groups that were added later.
void adopt_parameters(optim::Optimizer& optimizer, const detail::PreparedModels& models) {
  std::unordered_map<const void*, const optim::OptimizerParamGroup*> group_of;
  for (optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    std::vector<at::Tensor> adopted;
    for (const at::Tensor& parameter : group.params()) {
      // As in plain LibTorch, where it gets no gradient. Its replacement is listed by itself.
      if (models.is_orphan(parameter)) continue;
      const at::Tensor trained = models.trained_tensor(parameter);
      const auto [entry, is_new] = group_of.emplace(trained.unsafeGetTensorImpl(), &group);
      if (entry->second != &group) {
        fail(
            "a parameter of shape {} is in two groups of the optimizer; if it is tied, list it in "
            "one",
            core::shape_text(parameter.sizes()));
      }
      if (!is_new) continue;
      follow_with_state(optimizer, parameter, trained);
      adopted.push_back(trained);
    }
    group.params() = std::move(adopted);
  }
}

std::vector<at::Tensor> having_gradients(const optim::Optimizer& optimizer) {
  std::vector<at::Tensor> found;
  for (const optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    std::ranges::copy_if(group.params(), std::back_inserter(found),
                         [](const at::Tensor& parameter) { return parameter.grad().defined(); });
  }
  return found;
}

/// Collective. Makes the gradients those that the step is to use, but for the clipping that it
/// returns.
std::optional<detail::NormClip> finish_gradients(detail::Training& training,
                                                 const optim::Optimizer& optimizer) {
  training.complete_gradients();
  const double limit = training.settings().gradient_clipping;
  if (limit <= 0 || training.window().is_open()) return std::nullopt;
  return detail::NormClip(training.models(), having_gradients(optimizer), limit, /*norm_type=*/2);
}

/// Collective. The norm that clipping has taken saves it a pass over the gradients.
bool overflows(detail::Training& training, const optim::Optimizer& optimizer,
               const std::optional<detail::NormClip>& clip) {
  if (training.scaler() == nullptr) return false;
  const detail::PreparedModels& models = training.models();
  const c10::NoGradGuard no_grad;
  std::vector<at::Tensor> gradients = having_gradients(optimizer);
  for (at::Tensor& tensor : gradients) tensor = tensor.grad();
  const at::Tensor norm =
      clip ? clip->norm()
           : detail::norm_power(gradients, /*norm_type=*/2, models.optimizer_device());
  return !training.scaler()->admit(models.communicator(), norm, training.passes());
}

/// Clips the gradients in any case, and returns whether it has taken a fused step too.
bool clip_and_try_fused_step(const Settings& settings, optim::Optimizer& optimizer,
                             const std::optional<detail::NormClip>& clip) {
  if (clip) {
    const at::Tensor grad_scale = settings.fused_optimizer ? clip->as_grad_scale() : at::Tensor();
    if (grad_scale.defined() && detail::try_fused_step(optimizer, grad_scale)) return true;
    clip->apply();
  }
  return settings.fused_optimizer && detail::try_fused_step(optimizer);
}

/// Collective. A closure does its own clipping.
at::Tensor update_weights(detail::PreparedModels& models, optim::Optimizer& optimizer,
                          const std::optional<detail::NormClip>& clip,
                          const optim::Optimizer::LossClosure& closure) {
  const core::AutocastScope full_precision(models.communicator().device().type(), std::nullopt);
  at::Tensor loss;
  if (closure || !clip_and_try_fused_step(models.settings(), optimizer, clip)) {
    const auto groups = models.shard_groups();
    loss = groups ? detail::step_on_shards(models, *groups, optimizer, closure)
                  : optimizer.step(closure);
  }
  // Neither the fused kernels nor a step through `data()` tell autograd, or FSDP, of the change.
  models.note_step(having_gradients(optimizer));
  return loss;
}

optim::Optimizer::LossClosure shared_closure(detail::Training& training,
                                             const optim::Optimizer& optimizer,
                                             const optim::Optimizer::LossClosure& closure) {
  if (training.scaler() != nullptr || training.window().is_open()) {
    fail(
        "a step with a closure works neither under fp16 nor in the middle of an accumulation "
        "window; use bf16, and accumulate inside the closure");
  }
  core::Communicator& communicator = training.models().communicator();
  const c10::DeviceType device = communicator.device().type();
  return [&, device, dtype = core::autocast_type(device)] {
    const core::AutocastScope as_outside(device, dtype);
    at::Tensor loss = closure();
    if (const auto clip = finish_gradients(training, optimizer)) clip->apply();
    if (!loss.defined() || communicator.size() == 1) return loss;
    loss = loss.detach().clone(at::MemoryFormat::Contiguous);
    communicator.run(core::all_reduce("averaging a closure's loss", loss, Reduction::kMean));
    return loss;
  };
}

void clear_gradients(detail::PreparedModels& models, optim::Optimizer& optimizer,
                     bool set_to_none) {
  adopt_parameters(optimizer, models);
  optimizer.zero_grad(set_to_none);
  for (const optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    for (const at::Tensor& parameter : group.params()) models.clear_unsynced(parameter);
  }
  models.settle_gradients();
}

}  // namespace

Optimizer::Optimizer(optim::Optimizer& optimizer, std::shared_ptr<detail::Training> training)
    : training_(std::move(training)), record_(training_->record_of(optimizer)) {
  adopt_parameters(optimizer, training_->models());
}

at::Tensor Optimizer::step(const optim::Optimizer::LossClosure& closure) {
  optim::Optimizer& optimizer = unwrap();
  const auto shared = closure ? shared_closure(*training_, optimizer, closure) : nullptr;
  record_->zeroing.before_step(training_->moment_for(*record_));
  if (training_->window().is_open()) return {};
  const core::Traced traced(core::Activity::kOptimizer, "optimizer step");
  adopt_parameters(optimizer, training_->models());
  training_->note_use_of_gradients();
  detail::Loader::note_step();
  training_->models().settle_held();
  const auto clip = closure ? std::nullopt : finish_gradients(*training_, optimizer);
  record_->was_skipped = overflows(*training_, optimizer, clip);
  if (record_->was_skipped) return {};
  at::Tensor loss = update_weights(training_->models(), optimizer, clip, shared);
  training_->note_use_of_gradients();  // A closure has made new ones.
  training_->note_step(*record_);
  return loss;
}

void Optimizer::zero_grad(bool set_to_none) {
  const auto clear = [&models = training_->models(), &optimizer = unwrap(), set_to_none] {
    clear_gradients(models, optimizer, set_to_none);
  };
  record_->zeroing.ask(clear, training_->moment_for(*record_));
  training_->note_use_of_gradients();
}

std::uint64_t Optimizer::steps() const { return record_->steps; }
bool Optimizer::step_was_skipped() const { return record_->was_skipped; }
optim::Optimizer& Optimizer::unwrap() const { return record_->optimizer; }

}  // namespace muster
