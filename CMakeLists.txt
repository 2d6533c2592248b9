cmake_minimum_required(VERSION 3.25)
project(muster VERSION 0.1.0 LANGUAGES CXX)

option(MUSTER_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(MUSTER_INSTALL "Add the rules for installing Muster" ${PROJECT_IS_TOP_LEVEL})
option(MUSTER_WARNINGS_AS_ERRORS "Fail on warnings in Muster's own code" ${PROJECT_IS_TOP_LEVEL})

if(PROJECT_IS_TOP_LEVEL)
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
  if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
    # The time goes to LibTorch's kernels; -O3 here would only lengthen the build.
    set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG" CACHE STRING "Flags for Release builds" FORCE)
  endif()
endif()

if((CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 12) OR
   (CMAKE_CXX_COMPILER_ID STREQUAL "Clang" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 16))
  message(FATAL_ERROR "Building Muster takes GCC 12 or Clang 16, or a later one, but "
    "${CMAKE_CXX_COMPILER} is version ${CMAKE_CXX_COMPILER_VERSION}. Name another in the variable "
    "CXX, and configure afresh.")
endif()

list(APPEND CMAKE_MODULE_PATH "${PROJECT_SOURCE_DIR}/cmake")
find_package(LibTorch REQUIRED)
muster_read_torch(MUSTER_TORCH_VERSION MUSTER_TORCH_PREFIX)
if(MUSTER_TORCH_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "Muster needs LibTorch 2.11 or later, but ${MUSTER_TORCH_PREFIX} has "
    "'${MUSTER_TORCH_VERSION}'. Put a newer one on CMAKE_PREFIX_PATH.")
endif()
muster_check_torch_abi(abi_problem "${MUSTER_TORCH_PREFIX}")
if(abi_problem)
  message(FATAL_ERROR "${abi_problem}")
endif()
find_package(Threads REQUIRED)
include(MusterDependencies)
include(MusterBackends)
include(MusterTargets)

# Each folder uses only those above it.
add_subdirectory(base)
add_subdirectory(launcher)
add_subdirectory(core)
add_subdirectory(offload/plan)
add_subdirectory(offload)
add_subdirectory(ddp)
add_subdirectory(fsdp)
add_subdirectory(parallel)
add_subdirectory(runtime)
add_subdirectory(models)
add_subdirectory(apps)

if(MUSTER_INSTALL)
  include(MusterPackage)
endif()

if(MUSTER_BUILD_TESTS)
  enable_language(C)  # For an example.
  enable_testing()
  set_property(DIRECTORY APPEND PROPERTY TEST_INCLUDE_FILES
    "${PROJECT_SOURCE_DIR}/cmake/TestEnvironment.cmake")
  add_subdirectory(apps/examples)
  add_subdirectory(tests)
  add_subdirectory(benchmarks)
endif()
