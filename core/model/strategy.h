#pragma once

#include <memory>

#include "core/autograd/backward_hooks.h"
#include "core/comm/agreement.h"
#include "core/layout/shard.h"

namespace muster::core {

// Note [Stepping in the backward pass]
// A unit's shards are stepped as soon as their gradients are complete, and those are freed. The
// program still calls `step()` and `zero_grad()`. Whatever could tell the difference is refused:
// until the first of those calls, any use of the stepped weights, and until the second, any use of
// the gradients.
class EarlyStep {
 public:
  virtual ~EarlyStep() = default;

  virtual bool takes(const at::Tensor& shard) const = 0;
  /// They have their gradients.
  virtual void step(const std::vector<at::Tensor>& shards) = 0;
};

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
  bool is_inside_window = false;
  /// That of an fp16 loss.
  double loss_scale = 1;
  /// Null unless the pass may step.
  EarlyStep* early_step = nullptr;

  /// It differs, so that ranks which would step at different times are found out.
  const char* tag_of_ending() const {
    return is_inside_window ? "ending a backward pass that leaves its accumulation window open"
                            : "ending a backward pass";
  }
};

/// A way to train one model on several ranks. The defaults suit one that keeps parameters whole.
/// Its parameters are numbered in the order in which it was given them.
class Strategy : public BackwardListener {
 public:
  /// Null if it is whole on this rank.
  virtual const Shard* shard_of(std::size_t /*parameter*/) const { return nullptr; }
  /// Catches up with gradients that the user has cleared, through the model or the optimizer.
  virtual void settle_gradients() {}
  /// Catches up with what has been written through raw pointers to held parameters.
  virtual void settle_held() {}
  /// Collective. Catches up with an optimizer's step.
  virtual void settle_weights() {}
  /// Collective. Keeps a parameter whole for as long as the result lives.
  virtual std::shared_ptr<void> hold(std::size_t /*parameter*/) { return nullptr; }

  /// For the passes from now on.
  virtual void set_sync(Sync sync) = 0;
  /// Whether the ranks meet at the end of a pass, as things are set.
  virtual bool shares() const = 0;
  /// Whether the last pass left its gradients for a later one to share.
  virtual bool is_unsynced() const = 0;
  /// Collective. Gives all replicas the mean of their trainable weights.
  virtual void average_replicas() = 0;
  // These two are for unshared gradients that lie outside the trained tensors' own.
  virtual void scale_unsynced(double /*factor*/) {}
  virtual void clear_unsynced(std::size_t /*parameter*/) {}

  /// Collective. Averages the gradients that the program has assigned or changed, on any rank. It
  /// comes before clipping and before a step, if `shares`.
  virtual void share_assigned() {}
  /// What has been done to the gradients since that was the same on all ranks.
  virtual void accept_gradients() {}

  // These three are for what the program has written to sharded parameters.

  /// Adds to `rider()`.
  virtual void report_writes() {}
  /// Collective. Reads that from `rider()`, and gives each parameter one value.
  virtual void settle_writes(bool /*replicas_stay_apart*/) {}
  /// Throws between a step in the backward pass and the optimizer's `step()`.
  virtual void refuse_early_values() const {}
  /// A step or a checkpoint has given the parameter's shards values that take the place of those.
  virtual void note_new_values(std::size_t /*parameter*/) {}

  /// A strategy exchanges its flags through `Rider::carry`, at the end of a pass and in
  /// `share_assigned`.
  virtual Rider& rider() { return rider_; }

 private:
  Rider rider_;
};

}  // namespace muster::core
