# Finds what the optional back ends need. AUTO builds one if it can; ON makes that a requirement.
# Sets MUSTER_HAS_MPI and MUSTER_HAS_NCCL.

set(MUSTER_MPI AUTO CACHE STRING "Build the mpi back end: AUTO, ON or OFF")
set(MUSTER_NCCL AUTO CACHE STRING "Build for GPUs, with the nccl back end: AUTO, ON or OFF")

function(muster_backend name found needs)
  if(NOT found AND MUSTER_${name} AND NOT MUSTER_${name} STREQUAL "AUTO")
    message(FATAL_ERROR "MUSTER_${name} is ${MUSTER_${name}}, which needs ${needs}.")
  endif()
  set(MUSTER_HAS_${name} ${found} PARENT_SCOPE)
  message(STATUS "Muster: ${name} back end: ${found}")
endfunction()

set(found OFF)
if(MUSTER_MPI)
  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI QUIET COMPONENTS CXX)
  if(MPI_CXX_FOUND)
    set(found ON)
  endif()
endif()
muster_backend(MPI ${found} "Open MPI")

set(found OFF)
if(MUSTER_NCCL)
  find_package(LibTorchCuda QUIET)
  if(LibTorchCuda_FOUND)
    set(found ON)
  endif()
endif()
muster_backend(NCCL ${found} "a CUDA build of LibTorch, and the headers of CUDA and NCCL")
