#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

namespace muster::core {

/// While it lives, LibTorch's `clip_grad_norm_` and `clip_grad_value_` treat some gradients as the
/// accelerator's own functions would. Both are inline, so only their operators can be seen.
class GradientGuard {
 public:
  enum class Reason : std::uint8_t {
    /// An accumulation window is open: clipping does nothing, and zeroing is an error.
    kUnfinished,
    /// Its last batch has begun: only zeroing is.
    kAwaitLastPass,
    /// They come from fp16: clamping must not hide an overflow.
    kMayHaveOverflowed,
  };

  GradientGuard(std::vector<at::Tensor> gradients, Reason reason);
  GradientGuard(const GradientGuard&) = delete;
  GradientGuard& operator=(const GradientGuard&) = delete;
  ~GradientGuard();

  static bool covers(const at::Tensor& gradient);

 private:
  std::vector<at::Tensor> gradients_;
  std::vector<const void*> storages_;
};

}  // namespace muster::core
