#pragma once

#include <torch/optim/optimizer.h>

#include <memory>

namespace muster {
namespace detail {
class PreparedModels;
}  // namespace detail

/// A prepared optimizer. It drives the LibTorch optimizer that it was made from, which must outlive
/// it. Options and state stay in that one, so LibTorch's schedulers keep working on it.
class Optimizer {
 public:
  /// Updates the weights. All ranks must call it. The loss that a closure returns is averaged over
  /// the ranks, so that all of them take the same decisions.
  at::Tensor step(const torch::optim::Optimizer::LossClosure& closure = nullptr);
  void zero_grad(bool set_to_none = true);

  /// Under FSDP its groups hold this rank's flat shards in place of the parameters.
  torch::optim::Optimizer& unwrap() const { return *optimizer_; }

 private:
  friend class Accelerator;
  Optimizer(torch::optim::Optimizer& optimizer, std::shared_ptr<detail::PreparedModels> models);

  torch::optim::Optimizer* optimizer_;
  std::shared_ptr<detail::PreparedModels> models_;
};

}  // namespace muster
