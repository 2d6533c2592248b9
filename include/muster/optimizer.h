#pragma once

#include <torch/optim/optimizer.h>

#include <memory>

namespace muster {
namespace detail {
class Training;
struct OptimizerRecord;
}  // namespace detail

/// A second base class for an optimizer of your own that treats each element by itself and does not
/// go by shapes, as Lion does. Under FSDP it then steps flat shards, so its state is sharded too.
struct ElementWise {};

/// A prepared optimizer. It drives the LibTorch optimizer that it was made from, which must outlive
/// it. Options and state stay in that one. For LibTorch's own optimizers, `step` and `zero_grad` on
/// either object do the same.
class Optimizer {
 public:
  /// Collective. Updates the weights, except in the middle of an accumulation window. The loss that
  /// a closure returns is averaged over the ranks, so that all of them take the same decisions.
  at::Tensor step(const torch::optim::Optimizer::LossClosure& closure = nullptr);
  /// On all ranks alike. Clears the gradients, but spares those that a window has collected,
  /// whether it comes before `backward` or after `step`.
  void zero_grad(bool set_to_none = true);

  /// How often the weights have been updated.
  std::uint64_t steps() const;
  /// Whether the last step was left out because its fp16 gradients had overflowed.
  bool step_was_skipped() const;
  /// Under FSDP, the groups of LibTorch's own optimizers and of `ElementWise` ones hold this rank's
  /// flat shards in place of the parameters.
  torch::optim::Optimizer& unwrap() const;

 private:
  friend class Accelerator;
  Optimizer(torch::optim::Optimizer& optimizer, std::shared_ptr<detail::Training> training);

  std::shared_ptr<detail::Training> training_;
  std::shared_ptr<detail::OptimizerRecord> record_;
};

}  // namespace muster
