#pragma once

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>

namespace muster::core::gpu {

/// Puts Muster's CUDA kernels in the place of some of LibTorch's, or takes them away. No other
/// thread may be running an operator.
void replace_kernels(bool replaces);
/// Whether they are in place. The loss then has its own too.
bool uses_own_kernels();

/// Whether LibTorch can add a product of that half type to a float32 matrix as it computes it.
bool has_widening_products(c10::Device gpu, c10::ScalarType dtype);

}  // namespace muster::core::gpu
