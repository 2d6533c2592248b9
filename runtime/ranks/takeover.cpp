#include "runtime/ranks/takeover.h"

#include "core/kernels/cpu_kernels.h"
#include "core/kernels/gpu/operators.h"
#include "core/torch/cpu_allocator.h"

namespace muster::detail {

std::shared_ptr<void> take_cpu_allocator() {
  static Takeover allocator;
  return allocator.hold(&core::use_caching_cpu_allocator, &core::give_back_cpu_allocator);
}

std::shared_ptr<void> take_cpu_kernels(CpuMatmul choice) {
  static Takeover kernels;
  return kernels.hold([choice] { core::choose_cpu_kernels(choice); },
                      [] { core::choose_cpu_kernels(CpuMatmul::kLibtorch); });
}

std::shared_ptr<void> take_gpu_kernels() {
  static Takeover kernels;
  return kernels.hold([] { core::gpu::replace_kernels(true); },
                      [] { core::gpu::replace_kernels(false); });
}

}  // namespace muster::detail
