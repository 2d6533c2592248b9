#include "runtime/optim/early_steps.h"

#include <ATen/ops/zeros_like.h>

#include "base/fail.h"
#include "core/layout/shard_gradients.h"
#include "core/tensor/operator_call.h"
#include "runtime/optim/own_call.h"

namespace muster::detail {

void EarlySteps::start_pass(const Registry& registry) {
  places_.clear();
  for (const auto& record : registry.all_optimizers()) {
    const bool is_taken = record->is_prepared && can_step_in_parts(record->optimizer);
    const auto in_groups = is_taken ? places_in(record->optimizer) : std::vector<GroupPlace>();
    for (std::size_t i = 0; i < record->trained.size(); ++i) {
      const auto [entry, is_new] = places_.try_emplace(record->trained[i].unsafeGetTensorImpl());
      entry->second = is_taken && is_new ? Place{record, in_groups[i]} : Place();
    }
  }
}

bool EarlySteps::takes(const at::Tensor& shard) const {
  const auto found = places_.find(shard.unsafeGetTensorImpl());
  return found != places_.end() && found->second.record;
}

void EarlySteps::step(const std::vector<at::Tensor>& shards) {
  const core::Traced traced(core::Activity::kOptimizer, "optimizer step");
  const OwnCall own_call;
  for (const at::Tensor& shard : shards) {
    const auto& [record, in_groups] = places_.at(shard.unsafeGetTensorImpl());
    if (record->stepped_early.empty()) {
      record->early_options = describe_options({&record->optimizer});
    }
    record->stepped_early.insert(shard.unsafeGetTensorImpl());
    step_tensor(models_, store_, *record, in_groups);
    has_ever_stepped_ = true;
  }
}

std::shared_ptr<void> hide_early_steps(OptimizerRecord& record) {
  if (!record.stepped_early.empty() &&
      record.early_options != describe_options({&record.optimizer})) {
    fail(
        "the optimizer's options were changed between backward() and step(), but the backward pass "
        "has stepped with the old ones; change them after step(), or leave out "
        "--fsdp-step-in-backward");
  }
  const core::NoInterception own_operators;
  std::vector<std::pair<at::Tensor, at::Tensor>> hidden;
  for (const at::Tensor& trained : record.trained) {
    const auto spent = core::SpentGradient::of(trained.grad());
    if (!spent) continue;
    if (record.stepped_early.contains(trained.unsafeGetTensorImpl())) {
      if (spent->is_zeroed()) refuse_to_discard_early_steps(record);
      hidden.emplace_back(trained, trained.grad());
    } else if (spent->is_zeroed()) {
      trained.mutable_grad() = at::zeros_like(trained);
    } else {
      spent->refuse_use();
    }
  }
  if (hidden.size() < record.stepped_early.size()) refuse_to_discard_early_steps(record);
  record.stepped_early.clear();
  for (const auto& [trained, gradient] : hidden) trained.mutable_grad().reset();
  return {nullptr, [hidden](void* /*unused*/) {
            for (const auto& [trained, gradient] : hidden) trained.mutable_grad() = gradient;
          }};
}

void refuse_to_discard_early_steps(const OptimizerRecord& record) {
  if (record.stepped_early.empty()) return;
  fail(
      "gradients were cleared or replaced between backward() and step(), but the backward pass has "
      "stepped with them already; follow each backward() by step(), or leave out "
      "--fsdp-step-in-backward");
}

}  // namespace muster::detail
