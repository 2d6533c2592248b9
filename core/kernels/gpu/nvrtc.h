#pragma once

#include <string>

// The kernels of kernels.cu are compiled on first use, for the GPU that runs them. So the build
// needs no CUDA compiler, and no list of architectures.
namespace muster::core::gpu {

struct CompiledKernel {
  /// Machine code, or PTX.
  std::string image;
  std::string symbol;
};

/// `name` is as for `launch`. `architecture` is like `sm_90`, or
/// `compute_90` for PTX. It needs no GPU.
CompiledKernel compile_kernel(const std::string& name, const std::string& architecture);

}  // namespace muster::core::gpu
