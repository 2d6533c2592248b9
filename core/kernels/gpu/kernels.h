#pragma once

#include <ATen/core/Tensor.h>

// Muster's CUDA kernels. A build for CPUs alone has none, and never sees a tensor that needs one.
namespace muster::core::gpu {

/// Puts them in the place of some of LibTorch's, or takes them away. No other thread may be running
/// an operator.
void replace_kernels(bool replaces);

/// The cross-entropy of each row of `logits`, in float32. Given `factors`, it also replaces the
/// logits by the gradient of the losses' weighted sum. The elements of a row must be adjacent.
at::Tensor score_rows(const at::Tensor& logits, const at::Tensor& labels, const at::Tensor& factors,
                      float smoothing);

/// Whether a product of that half type can be added to a float32 matrix as it is computed.
bool has_widening_products(c10::Device gpu, at::ScalarType dtype);

}  // namespace muster::core::gpu
