#pragma once

#include <ATen/core/Tensor.h>

namespace muster::ddp {

/// One parameter's part of a bucket. The parameter shows it as its gradient, with no copy, yet a
/// program finds what it would in LibTorch: a gradient that it has kept stays as it was, and one
/// that it has assigned stays the gradient.
class GradientSlot {
 public:
  /// `memory` is flat.
  GradientSlot(at::Tensor parameter, at::Tensor memory);

  const at::Tensor& values() const { return values_; }

  /// Call it before `values` is written. If that is no longer the gradient, but the program still
  /// has it or a view of it, those move to memory of their own.
  void leave_kept_tensors();
  /// Whether the parameter has a gradient. If it has, makes sure that it is in `values`.
  bool collect() const;
  void collect_or_zero() const;
  /// Makes `values` the parameter's gradient.
  void show() const;

 private:
  bool is_shown() const;
  at::Tensor make_values() const;

  at::Tensor parameter_;
  at::Tensor memory_;
  /// The parameter's when it got its slot, as autograd would do it and as fused optimizers need it.
  c10::DimVector sizes_;
  c10::DimVector strides_;
  /// It has a storage of its own on `memory_`, whose users can be counted.
  at::Tensor values_;
};

}  // namespace muster::ddp
