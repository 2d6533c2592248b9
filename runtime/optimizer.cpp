#include <ATen/ops/full_like.h>
#include <muster/optimizer.h>
#include <torch/optim/adagrad.h>

#include <unordered_map>

#include "core/text.h"
#include "runtime/fused_step.h"
#include "runtime/prepared_models.h"
#include "runtime/sharded_step.h"
#include "settings/fail.h"

namespace muster {
namespace {

namespace optim = torch::optim;

/// Adagrad alone makes its state when it is constructed, which may be before the parameter is
/// sharded or has moved to its device.
void follow_with_state(optim::Optimizer& optimizer, const at::Tensor& parameter,
                       const at::Tensor& trained) {
  auto& states = optimizer.state();
  const auto found = states.find(parameter.unsafeGetTensorImpl());
  if (found == states.end()) return;
  auto* adagrad = dynamic_cast<optim::AdagradParamState*>(found->second.get());
  if (trained.is_same(parameter)) {
    if (adagrad != nullptr && adagrad->sum().device() != trained.device()) {
      adagrad->sum(adagrad->sum().to(trained.device()));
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

}  // namespace

Optimizer::Optimizer(optim::Optimizer& optimizer, std::shared_ptr<detail::PreparedModels> models)
    : optimizer_(&optimizer), models_(std::move(models)) {
  adopt_parameters(optimizer, *models_);
}

at::Tensor Optimizer::step(const optim::Optimizer::LossClosure& closure) {
  adopt_parameters(*optimizer_, *models_);
  models_->settle_gradients();
  core::Communicator& communicator = models_->communicator();
  optim::Optimizer::LossClosure averaged;
  if (closure) {
    averaged = [&] {
      at::Tensor loss = closure();
      if (!loss.defined() || communicator.size() == 1) return loss;
      loss = loss.detach().clone(at::MemoryFormat::Contiguous);
      communicator.run(core::all_reduce("averaging a closure's loss", loss, Reduction::kMean));
      return loss;
    };
  }

  at::Tensor loss;
  if (closure || !detail::try_fused_step(*optimizer_)) {
    loss = models_->job().settings.use_fsdp
               ? detail::step_on_shards(communicator, *optimizer_, averaged)
               : optimizer_->step(averaged);
  }
  // Neither the fused kernels nor a step through `data()` tell autograd, or FSDP, of the change.
  std::vector<at::Tensor> stepped;
  for (const optim::OptimizerParamGroup& group : optimizer_->param_groups()) {
    for (const at::Tensor& parameter : group.params()) {
      if (parameter.grad().defined()) stepped.push_back(parameter);
    }
  }
  models_->note_step(stepped);
  return loss;
}

void Optimizer::zero_grad(bool set_to_none) {
  adopt_parameters(*optimizer_, *models_);
  optimizer_->zero_grad(set_to_none);
  models_->settle_gradients();
}

}  // namespace muster
