add_custom_target(muster-benchmarks)
add_dependencies(muster-tests muster-benchmarks)

function(muster_benchmark target)
  muster_torch_target(${target})
  target_link_libraries(${target} PRIVATE ${ARGN})
  add_dependencies(muster-benchmarks ${target})
endfunction()

foreach(name checks checkpoint products stock)
  add_executable(muster-bench-${name} ${name}.cpp)
  muster_benchmark(muster-bench-${name} muster::runtime muster-core muster::models)
endforeach()

add_library(muster-bench-help MODULE help.cpp)
muster_benchmark(muster-bench-help muster-core)
set_target_properties(muster-bench-help PROPERTIES
  PREFIX "" DEFINE_SYMBOL "" LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")

if(MUSTER_HAS_MPI)
  add_executable(muster-bench-collectives collectives.cpp)
  # As in core/: MPI's compiler flags would not fit the precompiled header.
  muster_benchmark(muster-bench-collectives muster::runtime muster-core $<LINK_ONLY:MPI::MPI_CXX>)
  target_include_directories(muster-bench-collectives SYSTEM PRIVATE ${MPI_CXX_INCLUDE_DIRS})
  target_compile_definitions(muster-bench-collectives PRIVATE ${MPI_CXX_COMPILE_DEFINITIONS})
endif()
