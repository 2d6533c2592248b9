#include "core/kernels/gpu/nvrtc.h"

#include <ATen/cuda/CUDAContextLight.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/ScopeExit.h>
#include <cuda.h>
#include <nvrtc.h>
#include <torch/csrc/jit/codegen/fuser/cuda/fused_kernel.h>

#include <map>
#include <mutex>

#include "base/fail.h"
#include "core/kernels/gpu/launch.h"

namespace muster::core::gpu {
namespace {

constexpr const char* kSource =
#include "gpu_kernels.inc"
    ;

void check(nvrtcResult result) {
  if (result != NVRTC_SUCCESS) fail("NVRTC has failed: {}", nvrtcGetErrorString(result));
}

/// What NVRTC hands out through one function for its size and another for its bytes.
template <typename GetSize, typename Get>
std::string product_of(nvrtcProgram program, GetSize get_size, Get get) {
  std::size_t size = 0;
  check(get_size(program, &size));
  std::string bytes(size, '\0');
  check(get(program, bytes.data()));
  return bytes;
}

/// The driver is not linked, because a machine with no GPU lacks it.
template <typename Function, typename... Arguments>
void call_driver(const char* name, Arguments... arguments) {
  constexpr unsigned kDriverVersion = 12000;
  void* function = nullptr;
  C10_CUDA_CHECK(
      cudaGetDriverEntryPointByVersion(name, &function, kDriverVersion, cudaEnableDefault));
  if (function == nullptr) {
    fail("NVIDIA's driver has no {}; install one for CUDA 12 or later", name);
  }
  const CUresult result = reinterpret_cast<Function*>(function)(arguments...);
  if (result != CUDA_SUCCESS) fail("{} has failed with status {}", name, static_cast<int>(result));
}

/// The choice that LibTorch makes for its own: PTX if the GPU is newer than NVRTC.
std::string architecture_of(c10::Device gpu) {
  int major = 0;
  int minor = 0;
  bool is_machine_code = false;
  torch::jit::fuser::cuda::codegenOutputQuery(at::cuda::getDeviceProperties(gpu.index()), major,
                                              minor, is_machine_code);
  return fmt::format("{}_{}{}", is_machine_code ? "sm" : "compute", major, minor);
}

CUkernel kernel_named(c10::Device gpu, const std::string& name) {
  static std::mutex mutex;
  // Never destroyed: operators may still run while the process exits.
  static auto& loaded = *new std::map<std::pair<c10::DeviceIndex, std::string>, CUkernel>;
  const std::scoped_lock lock(mutex);
  CUkernel& kernel = loaded[{gpu.index(), name}];
  if (kernel != nullptr) return kernel;
  const auto [image, symbol] = compile_kernel(name, architecture_of(gpu));
  CUlibrary library = nullptr;
  call_driver<decltype(cuLibraryLoadData)>("cuLibraryLoadData", &library, image.data(), nullptr,
                                           nullptr, 0U, nullptr, nullptr, 0U);
  call_driver<decltype(cuLibraryGetKernel)>("cuLibraryGetKernel", &kernel, library, symbol.c_str());
  return kernel;
}

}  // namespace

CompiledKernel compile_kernel(const std::string& name, const std::string& architecture) {
  nvrtcProgram program = nullptr;
  check(nvrtcCreateProgram(&program, kSource, "kernels.cu", 0, nullptr, nullptr));
  const auto destroy = c10::make_scope_exit([&] { nvrtcDestroyProgram(&program); });
  check(nvrtcAddNameExpression(program, name.c_str()));
  const std::string target = "--gpu-architecture=" + architecture;
  const std::array options = {target.c_str(), "--std=c++17", "-default-device"};
  if (nvrtcCompileProgram(program, options.size(), options.data()) != NVRTC_SUCCESS) {
    fail("NVRTC cannot compile the kernel {} for {}: {}", name, architecture,
         product_of(program, nvrtcGetProgramLogSize, nvrtcGetProgramLog).c_str());
  }
  const char* symbol = nullptr;
  check(nvrtcGetLoweredName(program, name.c_str(), &symbol));
  return {architecture.starts_with("sm_") ? product_of(program, nvrtcGetCUBINSize, nvrtcGetCUBIN)
                                          : product_of(program, nvrtcGetPTXSize, nvrtcGetPTX),
          symbol};
}

int multiprocessors_of(c10::Device gpu) {
  return at::cuda::getDeviceProperties(gpu.index())->multiProcessorCount;
}

void launch_with(c10::Device gpu, const std::string& name, const Grid& grid, void** arguments) {
  const auto dims = [](const std::array<std::int64_t, 2>& sizes) {
    return dim3(static_cast<unsigned>(sizes[0]), static_cast<unsigned>(sizes[1]));
  };
  const c10::cuda::CUDAGuard on_gpu(gpu);
  C10_CUDA_CHECK(cudaLaunchKernel(kernel_named(gpu, name), dims(grid.blocks), dims(grid.threads),
                                  arguments, 0, c10::cuda::getCurrentCUDAStream()));
}

}  // namespace muster::core::gpu
