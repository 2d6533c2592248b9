// Gives a Python peer Muster's CPU kernels and allocator, so that a benchmark can tell their
// gain from that of the rest.

#include "core/kernels/cpu_kernels.h"
#include "core/torch/cpu_allocator.h"

extern "C" void help_the_peer() {
  muster::core::use_caching_cpu_allocator();
  muster::core::choose_cpu_kernels(muster::CpuMatmul::kAuto);
}
