# Finds the CUDA half of the LibTorch that FindLibTorch found, and defines LibTorch::Cuda. It needs
# no GPU and no CUDA compiler.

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

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(LibTorchCuda REQUIRED_VARS
  LibTorchCuda_LIBRARY LibTorchCuda_C10_LIBRARY LibTorchCuda_INCLUDE_DIR LibTorchCuda_CRT_DIR
  LibTorchCuda_NCCL_DIR LibTorchCuda_RUNTIME)

if(LibTorchCuda_FOUND AND NOT TARGET LibTorch::Cuda)
  add_library(LibTorch::Cuda INTERFACE IMPORTED GLOBAL)
  target_include_directories(LibTorch::Cuda INTERFACE
    "${LibTorchCuda_NCCL_DIR}" "${LibTorchCuda_INCLUDE_DIR}" "${LibTorchCuda_CRT_DIR}")
  target_compile_definitions(LibTorch::Cuda INTERFACE USE_C10D_NCCL)
  target_link_libraries(LibTorch::Cuda INTERFACE
    "${LibTorchCuda_LIBRARY}" "${LibTorchCuda_C10_LIBRARY}" "${LibTorchCuda_RUNTIME}")
elseif(LibTorchCuda_LIBRARY AND NOT LibTorchCuda_FOUND)
  message(WARNING "This LibTorch has CUDA, but the headers of CUDA or NCCL were not found, so "
    "Muster is built for CPUs alone. Set CUDAToolkit_ROOT, or give CMake -DMUSTER_NCCL=OFF.")
endif()
