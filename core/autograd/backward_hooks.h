#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

namespace muster::core {

/// Whether it can have a gradient, now or once it is unfrozen.
inline bool can_train(const at::Tensor& parameter) {
  return (parameter.is_floating_point() || parameter.is_complex()) && !parameter.is_inference();
}

/// Whether autograd is running a backward pass on this thread.
bool in_backward_pass();
/// Whether that pass adds to gradients. One of `torch::autograd::grad` does not.
bool pass_accumulates();
/// Whether it adds to all that it reaches. One that was given `inputs` does not.
bool pass_is_unlimited();

/// A parameter's gradient from one graph, which is `values` times `factor`. Whoever stores it
/// multiplies it in the same pass over its memory.
struct NewGradient {
  /// Undefined if the parameter turned out to have no effect.
  at::Tensor values;
  double factor = 1;
  /// Whether nothing else has their memory, so that they may be kept instead of copied.
  bool is_unshared = false;
};

/// Leaves it to the listener of the parameter to multiply the gradient that is on its way by
/// `factor`. Returns false if there is none, or if a hook on the accumulator would see it first.
/// It is for a hook on the parameter, and the next must pass the gradient on as it is.
bool leave_factor_to_listener(const at::Tensor& parameter, double factor);

/// Takes the place of autograd's gradient accumulation. Parameters are known by their index.
class BackwardListener {
 public:
  virtual ~BackwardListener() = default;

  /// Also discards what a backward pass that threw has left behind.
  virtual void backward_started() = 0;
  /// These trainable parameters are about to get a gradient. Comes again for a nested pass.
  virtual void gradients_expected(const std::vector<std::size_t>& parameters) = 0;
  virtual void gradient_arrived(std::size_t parameter, const NewGradient& gradient) = 0;
  virtual void backward_finished() = 0;
};

/// Connects a listener to the autograd engine, for parameters that are frozen at present too.
class BackwardHooks {
 public:
  BackwardHooks(const std::vector<at::Tensor>& parameters, BackwardListener& listener);
  BackwardHooks(const BackwardHooks&) = delete;
  BackwardHooks& operator=(const BackwardHooks&) = delete;
  ~BackwardHooks();

  /// Starts a pass ahead of autograd, so that it finishes even if no gradient reaches this rank.
  /// Dropping the result without `finish` abandons it. Without this call, a pass starts at its
  /// first gradient and finishes with the engine's.
  [[nodiscard]] std::shared_ptr<void> start();
  void finish();

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace muster::core
