// Gives a Python peer Muster's matrix products and allocator, so that a benchmark can tell their
// gain from that of the rest.

#include "core/torch/cpu_allocator.h"
#include "core/torch/cpu_matmul.h"

extern "C" void help_the_peer() {
  muster::core::use_caching_cpu_allocator();
  muster::core::choose_cpu_matmul(muster::CpuMatmul::kAuto);
}
