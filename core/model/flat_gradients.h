#pragma once

#include "core/comm/communicator.h"

// Gradients that lie end to end in a buffer, as those of a bucket or a slab do.
namespace muster::core {

/// Gradients on their way between the ranks.
struct Travelling {
  /// The gradients themselves, or a copy of them in another type.
  at::Tensor sent;
  /// What the copy is multiplied by, since small gradients would vanish in fp16.
  double scale = 1;

  /// Stores in `gradients`, or adds to them, what has come of it.
  void arrive(const at::Tensor& gradients, const at::Tensor& result, bool add) const {
    if (add) {
      gradients.add_(result.to(gradients.device()), 1 / scale);
    } else if (gradients.copy_(result); scale != 1) {
      gradients.div_(scale);
    }
  }
};

inline Travelling for_travel(Communicator& communicator, const at::Tensor& gradients,
                             std::optional<at::ScalarType> dtype, double loss_scale) {
  if (!dtype || *dtype == gradients.scalar_type() || !gradients.is_floating_point()) {
    return {gradients};
  }
  const double scale = dtype == at::kHalf ? loss_scale : 1;
  return {communicator.allocate(gradients.numel(), *dtype)
              .copy_(scale == 1 ? gradients : gradients.mul(scale)),
          scale};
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
