#pragma once

#include <c10/core/Device.h>
#include <cuda_runtime_api.h>

#include <array>
#include <string>

// The kernels of kernels.cu are compiled on first use, for the GPU that runs them. So the build
// needs no CUDA compiler, and no list of architectures.
namespace muster::core::gpu {

struct CompiledKernel {
  /// Machine code, or PTX.
  std::string image;
  std::string symbol;
};

/// `name` is written as in C++, with its template arguments. `architecture` is like `sm_90`, or
/// `compute_90` for PTX. It needs no GPU.
CompiledKernel compile_kernel(const std::string& name, const std::string& architecture);

struct Grid {
  dim3 blocks;
  dim3 threads;
};

void launch_with(c10::Device gpu, const std::string& name, Grid grid, void** arguments);

/// On that GPU's current stream. The arguments must have exactly the kernel's types.
template <typename... Arguments>
void launch(c10::Device gpu, const std::string& name, Grid grid, Arguments... arguments) {
  std::array addresses = {static_cast<void*>(&arguments)...};
  launch_with(gpu, name, grid, addresses.data());
}

}  // namespace muster::core::gpu
