#pragma once

#include <torch/library.h>

#include "core/kernels/processor.h"

namespace muster::core {

/// Where the processor cannot multiply in bf16 or fp16, LibTorch's products in those types are 3 to
/// 100 times slower than in float32. These kernels multiply such tensors in float32, which holds
/// their products exactly, and round each result once. The instructions would do the same.
///
/// `above_cpu` is for `BackendSelect`, the last key before the CPU's.
void add_widening_kernels(torch::Library& above_cpu, const Processor& processor);

}  // namespace muster::core
