#pragma once

#include <ATen/ScalarOps.h>
#include <ATen/ops/mul.h>

#include "core/autograd/backward_hooks.h"
#include "core/comm/process_group.h"

// Gradients that lie end to end in a buffer, as those of a bucket or a flat parameter do.
namespace muster::core {

/// `destination` may be of another type.
inline void copy_multiplied(at::Tensor destination, const at::Tensor& source, double factor) {
  if (factor == 1) {
    destination.copy_(source);
  } else {
    at::mul_out(destination, source, at::native::wrapped_scalar_tensor(factor));
  }
}

/// Gradients on their way between the ranks.
struct Travelling {
  /// The gradients themselves, or a copy of them in another type.
  at::Tensor sent;
  /// What the copy is multiplied by, since small gradients would vanish in fp16.
  double scale = 1;

  /// Stores in `gradients`, or adds to them, what has come of it.
  void arrive(const at::Tensor& gradients, const at::Tensor& result, bool add) const {
    if (add) {
      gradients.add_(result, 1 / scale);
    } else if (gradients.copy_(result); scale != 1) {
      gradients.div_(scale);
    }
  }
};

inline Travelling for_travel(ProcessGroup& process_group, const at::Tensor& gradients,
                             std::optional<at::ScalarType> dtype, double loss_scale) {
  if (!dtype || *dtype == gradients.scalar_type() || !gradients.is_floating_point()) {
    return {gradients};
  }
  const double scale = dtype == at::kHalf ? loss_scale : 1;
  const at::Tensor sent = process_group.allocate(gradients.numel(), *dtype);
  copy_multiplied(sent, gradients, scale);
  return {sent, scale};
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
inline void store_gradient(const at::Tensor& slot, const NewGradient& gradient, bool add) {
  if (add) {
    slot.add_(gradient.values, gradient.factor);
  } else if (gradient.values.is_sparse()) {
    slot.zero_().add_(gradient.values, gradient.factor);
  } else {
    copy_multiplied(slot, gradient.values, gradient.factor);
  }
}

/// Rounds up so that the next tensor in a flat buffer starts on a cache line, as kernels prefer.
inline std::int64_t aligned_count(std::int64_t count, at::ScalarType dtype) {
  const auto per_line = static_cast<std::int64_t>(64 / c10::elementSize(dtype));
  return (count + per_line - 1) / per_line * per_line;
}

}  // namespace muster::core
