#pragma once

#include <torch/library.h>

namespace muster::core {

/// Replaces the CPU's kernels for the tanh form of GELU.
void add_gelu_kernels(torch::Library& cpu);

}  // namespace muster::core
