add_custom_target(muster-examples)

function(muster_example target source)
  add_executable(${target} ${source})
  muster_torch_target(${target})
  target_link_libraries(${target} PRIVATE muster::runtime)
  add_dependencies(muster-examples ${target})
endfunction()

muster_example(muster-example minimal.cpp)
muster_example(muster-example-lora lora.cpp)
muster_example(muster-example-big-model big_model.cpp)
muster_example(muster-example-manual manual.cpp)
muster_example(muster-example-parallel parallel.cpp)
muster_example(muster-example-pipeline pipeline.cpp)
muster_example(muster-example-plain plain.cpp)
muster_example(muster-example-actors actors.cpp)
muster_example(muster-example-exported exported.cpp)
muster_example(muster-example-tune tune.cpp)
target_link_libraries(muster-example-tune PRIVATE muster::models)
muster_example(muster-example-digits digits.cpp)
muster_example(muster-example-digits-plain digits_plain.cpp)

if(MUSTER_HAS_MPI)
  muster_example(muster-example-solver solver.cpp)
  # As in core/: MPI's compiler flags would not fit the precompiled header.
  target_link_libraries(muster-example-solver PRIVATE $<LINK_ONLY:MPI::MPI_CXX>)
  target_include_directories(muster-example-solver SYSTEM PRIVATE ${MPI_CXX_INCLUDE_DIRS})
  target_compile_definitions(muster-example-solver PRIVATE ${MPI_CXX_COMPILE_DEFINITIONS})
endif()

add_executable(muster-example-c fit.c)
target_link_libraries(muster-example-c PRIVATE muster::c)
# For dlpack.h alone.
target_include_directories(muster-example-c SYSTEM PRIVATE "${MUSTER_TORCH_PREFIX}/include")
target_compile_options(muster-example-c PRIVATE -Wall -Wextra)
set_target_properties(muster-example-c PROPERTIES C_STANDARD 99 LINKER_LANGUAGE CXX
  RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
add_dependencies(muster-examples muster-example-c)
