#pragma once

#include "runtime/step/training.h"

namespace muster::detail {

/// Clipping by norm in its two passes, so that an optimizer's kernel can do the second.
class NormClip {
 public:
  /// Collective. Takes the norm over all shards of the gradients of `trained`, which must all have
  /// one.
  NormClip(const PreparedModels& models, const std::vector<at::Tensor>& trained, double max_norm,
           double norm_type);

  /// Before clipping. A float64 scalar, on the device unless the shards are offloaded.
  const at::Tensor& norm() const { return norm_; }
  void apply() const;
  /// What a fused step must divide the gradients by, in place of `apply`. Undefined if it cannot do
  /// that exactly, and if it is known that there is nothing to clip.
  at::Tensor as_grad_scale() const;

 private:
  /// Whether the host can see, with no wait, that the norm is within the limit.
  bool is_known_to_fit() const;

  std::vector<at::Tensor> gradients_;
  double max_norm_;
  at::Tensor norm_;
};

// Both are collective, and do nothing in the middle of an accumulation window.

/// Returns the norm before clipping.
at::Tensor clip_gradient_norm(Training& training, const std::vector<at::Tensor>& parameters,
                              double max_norm, double norm_type);
void clip_gradient_values(Training& training, const std::vector<at::Tensor>& parameters,
                          double limit);

}  // namespace muster::detail
