#pragma once

#include <torch/library.h>

#include "base/settings.h"
#include "core/kernels/processor.h"

namespace muster::core {

/// Replaces the CPU's kernels for matrix products by ones that send float32 to the routine that is
/// fastest for its shape, or under `kOnednn` all large products to oneDNN.
void add_matmul_kernels(torch::Library& cpu, CpuMatmul choice, const Processor& processor);

}  // namespace muster::core
