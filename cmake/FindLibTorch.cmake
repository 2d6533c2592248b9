# Finds LibTorch in a conda environment, a PyTorch wheel or a LibTorch archive, and defines
# LibTorch::LibTorch. Point CMAKE_PREFIX_PATH at the folder that holds include/ and lib/.
#
# LibTorch's own package file is used only if the enclosing project has loaded it: for a wheel it
# demands a CUDA toolkit, which a machine that trains on CPUs does not have.

if(TARGET torch)
  set(LibTorch_FOUND TRUE)
  if(NOT TARGET LibTorch::LibTorch)
    add_library(LibTorch::LibTorch INTERFACE IMPORTED GLOBAL)
    target_link_libraries(LibTorch::LibTorch INTERFACE torch)
  endif()
  return()
endif()

find_path(LibTorch_INCLUDE_DIR torch/csrc/api/include/torch/torch.h)
find_library(LibTorch_CPU_LIBRARY torch_cpu)
find_library(LibTorch_C10_LIBRARY c10)

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(LibTorch
  REQUIRED_VARS LibTorch_CPU_LIBRARY LibTorch_C10_LIBRARY LibTorch_INCLUDE_DIR
  REASON_FAILURE_MESSAGE "Run scripts/build, or add LibTorch's folder to CMAKE_PREFIX_PATH.")

if(LibTorch_FOUND AND NOT TARGET LibTorch::LibTorch)
  add_library(LibTorch::LibTorch INTERFACE IMPORTED GLOBAL)
  target_include_directories(LibTorch::LibTorch INTERFACE
    "${LibTorch_INCLUDE_DIR}" "${LibTorch_INCLUDE_DIR}/torch/csrc/api/include")
  target_link_libraries(LibTorch::LibTorch INTERFACE
    "${LibTorch_CPU_LIBRARY}" "${LibTorch_C10_LIBRARY}")
endif()
