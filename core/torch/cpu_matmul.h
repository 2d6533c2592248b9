#pragma once

#include "settings/settings.h"

// LibTorch gives float32 matrix products to its BLAS, which on some processors reaches under half
// the rate of the oneDNN that LibTorch also contains. This sends them there instead, for all
// threads and below autograd, so that every model and its backward pass gain from it.
namespace muster::core {

/// Call it while no other thread runs an operator. `kAuto` measures both at the first large
/// product.
void choose_cpu_matmul(CpuMatmul choice);

}  // namespace muster::core
