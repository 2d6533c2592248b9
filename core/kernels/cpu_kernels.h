#pragma once

#include "base/settings.h"
#include "core/kernels/processor.h"

// Kernels that take the place of some of LibTorch's, for all threads and below autograd, so that
// every model and its backward pass gain from them. Which one runs follows from the processor, the
// thread count and the tensors' shapes alone, so the same job gives the same bits.
namespace muster::core {

/// Call it while no other thread runs an operator. `kLibtorch` leaves all of LibTorch's in place.
void choose_cpu_kernels(CpuMatmul choice, const Processor& processor = this_processor());

}  // namespace muster::core
