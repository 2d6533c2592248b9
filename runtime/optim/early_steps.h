#pragma once

#include <unordered_map>

#include "runtime/optim/registry.h"
#include "runtime/optim/state/partial_step.h"

namespace muster::detail {

/// The optimizers' side of Note [Stepping in the backward pass].
class EarlySteps final : public core::EarlyStep {
 public:
  EarlySteps(const PreparedModels& models, StateStore& store) : models_(models), store_(store) {}

  /// Before a pass that may step. It takes the tensors that just one optimizer has, if that is
  /// prepared and can step in parts.
  void start_pass(const Registry& registry);
  void end_pass() { places_.clear(); }
  bool has_ever_stepped() const { return has_ever_stepped_; }

  bool takes(const at::Tensor& shard) const override;
  void step(const std::vector<at::Tensor>& shards) override;

 private:
  struct Place {
    /// Null if the tensor is not taken.
    std::shared_ptr<OptimizerRecord> record;
    GroupPlace in_groups{};
  };

  const PreparedModels& models_;
  StateStore& store_;
  std::unordered_map<const void*, Place> places_;
  bool has_ever_stepped_ = false;
};

/// For the optimizer's `step()`. While the result lives, what the backward pass has stepped shows
/// no gradient. Throws if that step was not the one that this would take.
[[nodiscard]] std::shared_ptr<void> hide_early_steps(OptimizerRecord& record);
/// For its `zero_grad()`. Throws if that is to discard gradients that have been stepped.
void refuse_to_discard_early_steps(const OptimizerRecord& record);

}  // namespace muster::detail
