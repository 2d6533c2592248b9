#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

// Passes over many gradients. On a device each takes a few launches, and the host does not wait.
namespace muster::detail {

/// The sum of |x|^`norm_type` over all elements, or the largest |x| if that type is infinite. It is
/// a float64 scalar on `place`.
at::Tensor norm_power(const std::vector<at::Tensor>& gradients, double norm_type,
                      c10::Device place);

void multiply(const std::vector<at::Tensor>& gradients, double factor);
/// `factor` is a float64 scalar on the gradients' device.
void multiply(const std::vector<at::Tensor>& gradients, const at::Tensor& factor);

/// Limits each element to ±`limit`. With `keeps_overflows`, an infinity becomes a NaN instead.
/// Sparse gradients must be coalesced.
void clamp(const std::vector<at::Tensor>& gradients, double limit, bool keeps_overflows);

}  // namespace muster::detail
