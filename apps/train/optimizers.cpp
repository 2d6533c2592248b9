#include "apps/train/optimizers.h"

#include <torch/optim/adamw.h>
#include <torch/optim/sgd.h>

#include <algorithm>
#include <cmath>

#include "models/hub/parameters.h"

namespace muster::train {
namespace {

WarmupOptions schedule_options(const Arguments& arguments, std::int64_t steps) {
  if (arguments.lr_schedule == "constant") return {.warmup_steps = arguments.warmup_steps};
  return {.warmup_steps = arguments.warmup_steps,
          .decay = arguments.lr_schedule == "linear" ? Decay::kLinear : Decay::kCosine,
          .total_steps = steps};
}

template <typename Kind, typename Options>
std::unique_ptr<torch::optim::Optimizer> make_optimizer(const std::vector<at::Tensor>& parameters,
                                                        const Arguments& arguments) {
  const Options options(arguments.lr);
  if (!arguments.weight_decay) return std::make_unique<Kind>(parameters, options);
  std::vector<torch::optim::OptimizerParamGroup> groups;
  for (const bool decays : {true, false}) {
    // Norms and biases have one dimension.
    std::vector<at::Tensor> own = parameters;
    std::erase_if(own,
                  [&](const at::Tensor& parameter) { return (parameter.dim() > 1) != decays; });
    if (own.empty()) continue;
    auto decaying = std::make_unique<Options>(options);
    decaying->weight_decay(decays ? *arguments.weight_decay : 0);
    groups.emplace_back(own, std::move(decaying));
  }
  return std::make_unique<Kind>(groups, options);
}

}  // namespace

Optimizers::Member::Member(Accelerator& accelerator, std::unique_ptr<torch::optim::Optimizer> given,
                           const WarmupOptions& options)
    : original(std::move(given)),
      prepared(accelerator.prepare(*original)),
      schedule(*original, options),
      scheduler(accelerator.prepare(schedule, prepared)) {}

Optimizers::Optimizers(Accelerator& accelerator, ModuleRef model, const Arguments& arguments,
                       std::int64_t steps) {
  const WarmupOptions schedule = schedule_options(arguments, steps);
  const auto is_frozen = [](const at::Tensor& parameter) { return !parameter.requires_grad(); };
  std::vector<at::Tensor> rest = hub::parameters_of(model);
  std::erase_if(rest, is_frozen);
  if (arguments.optimizer == "sgd") {
    members_.emplace_back(
        accelerator, make_optimizer<torch::optim::SGD, torch::optim::SGDOptions>(rest, arguments),
        schedule);
    return;
  }
  if (arguments.optimizer == "muon") {
    std::vector<at::Tensor> matrices = hub::matrices_of_blocks(model);
    std::erase_if(matrices, is_frozen);
    if (matrices.empty()) {
      throw Error("the model has no matrices in numbered blocks for --optimizer muon; use adamw");
    }
    std::erase_if(rest, [&](const at::Tensor& parameter) {
      return std::ranges::any_of(
          matrices, [&](const at::Tensor& matrix) { return matrix.is_same(parameter); });
    });
    members_.emplace_back(accelerator, make_optimizer<Muon, MuonOptions>(matrices, arguments),
                          schedule);
    if (rest.empty()) return;
  }
  members_.emplace_back(
      accelerator, make_optimizer<torch::optim::AdamW, torch::optim::AdamWOptions>(rest, arguments),
      schedule);
}

void Optimizers::step() {
  for (Member& member : members_) member.prepared.step();
  for (Member& member : members_) {
    member.prepared.zero_grad();
    member.scheduler.step();
  }
}

bool Optimizers::step_was_skipped() const {
  return std::ranges::any_of(
      members_, [](const Member& member) { return member.prepared.step_was_skipped(); });
}

double Optimizers::rate() const {
  return members_.front().original->param_groups().front().options().get_lr();
}

void Optimizers::refresh_rates() {
  for (Member& member : members_) member.schedule.refresh_rates();
}

bool Optimizers::are_weights_finite() const {
  bool are_finite = true;
  for (const Member& member : members_) {
    for (const auto& group : member.original->param_groups()) {
      for (const at::Tensor& weights : group.params()) {
        if (weights.numel() == 0) continue;
        const auto [lowest, highest] = weights.detach().aminmax();
        are_finite &= std::isfinite(lowest.item<double>()) && std::isfinite(highest.item<double>());
      }
    }
  }
  return are_finite;
}

}  // namespace muster::train
