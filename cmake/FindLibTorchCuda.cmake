# Finds the CUDA half of the LibTorch that FindLibTorch found, and defines LibTorch::Cuda. It needs
# no GPU and no CUDA compiler.

# Gives the version of the nccl.h that LibTorch was compiled with, or nothing if a program that is
# linked with it cannot run here. LibTorch has that in none of its headers.
function(muster_read_nccl_of_torch version)
  set(${version} "" PARENT_SCOPE)
  if(CMAKE_CROSSCOMPILING)
    return()
  endif()
  try_run(status is_built SOURCE_FROM_CONTENT nccl_of_torch.cpp [[
      #include <cstdint>
      #include <iostream>
      namespace torch::cuda::nccl { std::uint64_t version(); }
      int main() {
        const std::uint64_t packed = torch::cuda::nccl::version();
        std::cout << (packed >> 32) << '.' << (packed >> 16 & 0xFFFF) << '.' << (packed & 0xFFFF);
      }]]
    NO_CACHE CXX_STANDARD 20 LINK_OPTIONS "LINKER:--allow-shlib-undefined"
    LINK_LIBRARIES "${LibTorchCuda_LIBRARY}" RUN_OUTPUT_STDOUT_VARIABLE printed)
  if(is_built AND status EQUAL 0)
    set(${version} "${printed}" PARENT_SCOPE)
  else()
    message(STATUS "Muster: could not ask LibTorch for its NCCL; a job will compare the versions")
  endif()
endfunction()

# ncclConfig_t grows with each minor release, and LibTorch fills one that Muster has allocated.
function(muster_nccl_differs result first second)
  string(REGEX MATCH "^[0-9]+[.][0-9]+" first "${first}")
  string(REGEX MATCH "^[0-9]+[.][0-9]+" second "${second}")
  if(first AND second AND NOT first VERSION_EQUAL second)
    set(${result} TRUE PARENT_SCOPE)
  else()
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

if(TARGET torch_cpu)
  get_target_property(torch_library torch_cpu LOCATION)
else()
  set(torch_library "${LibTorch_CPU_LIBRARY}")
endif()
cmake_path(GET torch_library PARENT_PATH torch_folder)
find_library(LibTorchCuda_LIBRARY torch_cuda PATHS "${torch_folder}" NO_DEFAULT_PATH)
find_library(LibTorchCuda_C10_LIBRARY c10_cuda PATHS "${torch_folder}" NO_DEFAULT_PATH)

# A wheel's CUDA and NCCL lie beside it. They come first, being what it was built with.
cmake_path(SET wheels NORMALIZE "${torch_folder}/../../nvidia")
file(GLOB cuda_roots "${wheels}/cu[0-9]*")
list(APPEND cuda_roots "${wheels}/nccl" ${CUDAToolkit_ROOT} $ENV{CUDA_HOME} /usr/local/cuda)
find_path(LibTorchCuda_INCLUDE_DIR cuda_runtime_api.h HINTS ${cuda_roots} PATH_SUFFIXES include)
find_path(LibTorchCuda_CRT_DIR crt/host_config.h HINTS ${cuda_roots} PATH_SUFFIXES include)
find_path(LibTorchCuda_NCCL_DIR nccl.h HINTS ${cuda_roots} PATH_SUFFIXES include)
find_library(LibTorchCuda_RUNTIME NAMES libcudart.so.13 cudart NAMES_PER_DIR
  HINTS ${cuda_roots} PATH_SUFFIXES lib lib64)

# LibTorch and cuDNN load NVRTC by name, and NVRTC its built-ins. A wheel's lie where the loader does
# not look, so Python loads them ahead, and we link them. Muster's own kernels need it too.
file(GLOB LibTorchCuda_NVRTC
  "${wheels}/cu[0-9]*/lib/libnvrtc.so.*" "${wheels}/cu[0-9]*/lib/libnvrtc-builtins.so.*"
  "${wheels}/cuda_nvrtc/lib/libnvrtc.so.*" "${wheels}/cuda_nvrtc/lib/libnvrtc-builtins.so.*")
if(NOT LibTorchCuda_NVRTC)
  find_library(LibTorchCuda_TOOLKIT_NVRTC nvrtc HINTS ${cuda_roots} PATH_SUFFIXES lib lib64)
  set(LibTorchCuda_NVRTC "${LibTorchCuda_TOOLKIT_NVRTC}")
endif()

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(LibTorchCuda REQUIRED_VARS
  LibTorchCuda_LIBRARY LibTorchCuda_C10_LIBRARY LibTorchCuda_INCLUDE_DIR LibTorchCuda_CRT_DIR
  LibTorchCuda_NCCL_DIR LibTorchCuda_RUNTIME LibTorchCuda_NVRTC)

if(LibTorchCuda_FOUND AND NOT TARGET LibTorch::Cuda)
  add_library(LibTorch::Cuda INTERFACE IMPORTED GLOBAL)
  target_include_directories(LibTorch::Cuda INTERFACE
    "${LibTorchCuda_NCCL_DIR}" "${LibTorchCuda_INCLUDE_DIR}" "${LibTorchCuda_CRT_DIR}")
  target_compile_definitions(LibTorch::Cuda INTERFACE USE_C10D_NCCL)
  target_link_libraries(LibTorch::Cuda INTERFACE
    "${LibTorchCuda_LIBRARY}" "${LibTorchCuda_C10_LIBRARY}" "${LibTorchCuda_RUNTIME}")
  # In the cache, because each folder that links a program must see it.
  set(CMAKE_LINK_LIBRARY_USING_muster_always
    "LINKER:--push-state,--no-as-needed" "<LINK_ITEM>" "LINKER:--pop-state" CACHE INTERNAL "")
  set(CMAKE_LINK_LIBRARY_USING_muster_always_SUPPORTED TRUE CACHE INTERNAL "")
  foreach(library ${LibTorchCuda_NVRTC})
    target_link_libraries(LibTorch::Cuda INTERFACE "$<LINK_LIBRARY:muster_always,${library}>")
  endforeach()
elseif(LibTorchCuda_LIBRARY AND NOT LibTorchCuda_FOUND)
  message(WARNING "This LibTorch has CUDA, but the headers of CUDA or NCCL were not found, so "
    "Muster is built for CPUs alone. Set CUDAToolkit_ROOT, or give CMake -DMUSTER_NCCL=OFF.")
endif()
