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
/// it. It is a LibTorch optimizer too, whose groups, options and state are that one's, so helpers
/// and schedulers take it. A copy is another handle.
class Optimizer final : public torch::optim::Optimizer {
 public:
  Optimizer(const Optimizer& other);
  Optimizer& operator=(const Optimizer& other);
  ~Optimizer() override = default;
  /// Collective. Updates the weights, except in the middle of an accumulation window. The loss that
  /// a closure returns is averaged over the ranks, so that all of them take the same decisions.
  at::Tensor step(LossClosure closure = nullptr) override;
  /// On all ranks alike. Clears the gradients, but spares those that a window has collected,
  /// whether it comes before `backward` or after `step`.
  using torch::optim::Optimizer::zero_grad;
  /// For `torch::save`, which refuses a sharded state. `Accelerator::save_archive` takes any.
  void save(torch::serialize::OutputArchive& archive) const override;
  /// For `torch::load`, on all ranks alike. It shards the state of LibTorch's own optimizers.
  void load(torch::serialize::InputArchive& archive) override;

  /// How often the weights have been updated.
  std::uint64_t steps() const;
  /// Whether the last step was left out because its fp16 gradients had overflowed.
  bool step_was_skipped() const;
  /// Under FSDP, the groups of LibTorch's own optimizers and of `ElementWise` ones hold this rank's
  /// flat shards in place of the parameters.
  torch::optim::Optimizer& unwrap() const;

 private:
  friend class Accelerator;
  friend class torch::optim::Optimizer;
  Optimizer(torch::optim::Optimizer& optimizer, std::shared_ptr<detail::Training> training);

  std::shared_ptr<detail::Training> training_;
  std::shared_ptr<detail::OptimizerRecord> record_;
};

}  // namespace muster
