#pragma once

#include <memory>

#include "core/comm/communicator.h"
#include "core/model/shard.h"
#include "core/torch/backward_hooks.h"

namespace muster::core {

/// Whether a backward pass shares its gradients among the ranks.
struct Sync {
  enum class When : std::uint8_t {
    kNow,
    /// Later, unless keeping them would take memory.
    kLaterIfFree,
    kLater,
  };

  When when = When::kNow;
  /// Under Local SGD, each replica of the model keeps its gradients for good.
  bool replicas_stay_apart = false;
};

/// A way to train one model on several ranks. The defaults suit one that keeps parameters whole.
/// Its parameters are numbered in the order in which it was given them.
class Strategy : public BackwardListener {
 public:
  /// Null if the tensor is whole on this rank, or is not this model's.
  virtual const Shard* shard_of(const at::Tensor& /*parameter*/) const { return nullptr; }
  /// Catches up with gradients that the user has cleared, through the model or the optimizer.
  virtual void settle_gradients() {}
  /// Collective. Catches up with an optimizer's step.
  virtual void settle_weights() {}
  /// Collective. Keeps a parameter whole for as long as the result lives.
  virtual std::shared_ptr<void> hold(const at::Tensor& /*parameter*/) { return nullptr; }

  /// For the passes from now on.
  virtual void set_sync(Sync sync) = 0;
  /// Whether the last pass left its gradients for a later one to share.
  virtual bool is_unsynced() const = 0;
  /// Collective. Gives all replicas the mean of their trainable weights.
  virtual void average_replicas() = 0;
  // These two are for unshared gradients that lie outside the trained tensors' own.
  virtual void scale_unsynced(double /*factor*/) {}
  virtual void clear_unsynced(const at::Tensor& /*parameter*/) {}
};

/// `gradients`, or a copy of them in the type in which they are to travel.
inline at::Tensor for_travel(Communicator& communicator, const at::Tensor& gradients,
                             std::optional<at::ScalarType> dtype) {
  if (!dtype || *dtype == gradients.scalar_type() || !gradients.is_floating_point()) {
    return gradients;
  }
  return communicator.allocate(gradients.numel(), *dtype).copy_(gradients);
}

/// Whether `owner` has a gradient. If it has, makes sure that it is in `slot`.
inline bool gradient_into_slot(const at::Tensor& owner, const at::Tensor& slot) {
  at::Tensor& gradient = owner.mutable_grad();
  if (!gradient.defined()) return false;
  if (gradient.is_sparse() || !gradient.is_set_to(slot)) {
    slot.copy_(gradient.to_dense());
    gradient = slot;
  }
  return true;
}

/// Stores a new gradient in `slot`, or adds it to what is there.
inline void store_gradient(const at::Tensor& slot, const at::Tensor& gradient, bool add) {
  if (add) {
    slot.add_(gradient);
  } else if (gradient.is_sparse()) {
    slot.zero_().add_(gradient);
  } else {
    slot.copy_(gradient);
  }
}

/// Rounds up so that the next tensor in a flat buffer starts on a cache line, as kernels prefer.
inline std::int64_t aligned_count(std::int64_t count, at::ScalarType dtype) {
  const auto per_line = static_cast<std::int64_t>(64 / c10::elementSize(dtype));
  return (count + per_line - 1) / per_line * per_line;
}

}  // namespace muster::core
