#pragma once

#include <torch/library.h>

namespace muster::core {

/// Replaces the CPU's flash attention for float32 without a mask. LibTorch's own skips what a
/// causal mask hides only in blocks of 512 keys, and gives its BLAS blocks that are too small for
/// it.
void add_attention_kernels(torch::Library& cpu);

}  // namespace muster::core
