#pragma once

#include <ATen/core/Tensor.h>

#include <array>

// The host's side of kernels.cu. A `try_` function takes an operator's arguments, and returns an
// undefined tensor for all that its kernel does not serve, mistakes included.
namespace muster::core::gpu {

/// For a half type and float32, in either order. LibTorch moves one element at a time where types
/// differ, as under autocast they do at each residual connection and each gradient of a cast.
at::Tensor try_add(const at::Tensor& left, const at::Tensor& right, const at::Scalar& alpha);
/// The same for a copy into float32. Returns the target.
at::Tensor try_copy(const at::Tensor& target, const at::Tensor& source);

/// For a half type, over all dimensions but the last, as the gradient of a bias is.
at::Tensor try_sum(const at::Tensor& input, at::IntArrayRef dims, bool keepdim);

/// The gradients of the input, the weight and the bias in one pass, where LibTorch makes two. It is
/// for float32, in which autocast keeps this operator.
std::array<at::Tensor, 3> try_layer_norm_backward(const at::Tensor& d_output,
                                                  const at::Tensor& input, const at::Tensor& means,
                                                  const at::Tensor& rstds,
                                                  const at::Tensor& weight);

/// The cross-entropy of each row of `logits`, in float32. Given `factors`, it also replaces the
/// logits by the gradient of the losses' weighted sum. The elements of a row must be adjacent.
at::Tensor score_rows(const at::Tensor& logits, const at::Tensor& labels, const at::Tensor& factors,
                      float smoothing);

}  // namespace muster::core::gpu
