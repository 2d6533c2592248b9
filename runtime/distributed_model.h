#pragma once

#include "core/model/strategy.h"

namespace muster::detail {

/// A strategy, connected to autograd.
class DistributedModel final : public core::BackwardListener {
 public:
  /// `shared_buffers` follow rank 0's whenever gradients or weights are shared.
  DistributedModel(core::Communicator& communicator, std::shared_ptr<core::Strategy> strategy,
                   const std::vector<at::Tensor>& parameters,
                   std::vector<at::Tensor> shared_buffers);

  core::Communicator& communicator() const { return communicator_; }
  core::Strategy& strategy() const { return *strategy_; }
  core::BackwardHooks& hooks() { return hooks_; }

  void set_sync(core::Sync sync);
  /// Collective.
  void average_replicas();

  void backward_started() override { strategy_->backward_started(); }
  void gradients_expected(const std::vector<std::size_t>& parameters) override {
    strategy_->gradients_expected(parameters);
  }
  void gradient_arrived(std::size_t parameter, const core::NewGradient& gradient) override {
    strategy_->gradient_arrived(parameter, gradient);
  }
  void backward_finished() override;

 private:
  core::Communicator& communicator_;
  std::shared_ptr<core::Strategy> strategy_;
  std::vector<at::Tensor> shared_buffers_;
  bool replicas_stay_apart_ = false;
  core::BackwardHooks hooks_;
};

}  // namespace muster::detail
