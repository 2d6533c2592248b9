add_library(muster-test-support STATIC support/subprocess.cpp)
muster_target(muster-test-support)
target_link_libraries(muster-test-support PUBLIC GTest::gmock GTest::gtest)
target_compile_definitions(muster-test-support PRIVATE
  MUSTER_HAS_MPI=$<IF:$<BOOL:${MUSTER_HAS_MPI}>,true,false>
  MUSTER_HAS_TCP=$<IF:$<BOOL:${MUSTER_HAS_TCP}>,true,false>
  MUSTER_BIN_DIR="$<PATH:RELATIVE_PATH,${PROJECT_BINARY_DIR}/bin,${PROJECT_BINARY_DIR}/tests/bin>")

# Tests spend their time in the libraries, and optimising them would double that of the build.
set(unoptimised $<$<CONFIG:Release>:-O0>)
muster_precompiled_header(muster-test-pch <gmock/gmock.h> <nlohmann/json.hpp>)
target_link_libraries(muster-test-pch PRIVATE GTest::gmock nlohmann_json::nlohmann_json)
target_compile_options(muster-test-pch PRIVATE ${unoptimised})

# A test program, made of all sources in a folder.
function(muster_test_program target folder)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  add_executable(${target} ${sources})
  if(folder STREQUAL "launcher")
    muster_target(${target})
  else()
    muster_torch_target(${target} HEADER_OF muster-test-pch)
  endif()
  target_compile_options(${target} PRIVATE ${unoptimised})
  target_link_libraries(${target} PRIVATE ${ARGN} GTest::gmock nlohmann_json::nlohmann_json)
  set_target_properties(${target} PROPERTIES
    RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests/bin")
  add_dependencies(muster-tests ${target})
endfunction()

add_custom_target(muster-tests)
add_dependencies(muster-tests muster-programs muster-examples)

# The launcher, with shell commands for ranks.
muster_test_program(launcher-tests launcher muster-test-support muster-launcher GTest::gtest_main)
# Parts of the runtime, in one process.
muster_test_program(unit-tests unit
  muster::runtime muster-fsdp muster-parallel muster-plain-models muster-test-support GTest::gtest_main)
# Tests that every rank of a job runs at once.
file(GLOB mock_sources CONFIGURE_DEPENDS mock/*.cpp)
add_library(muster-mock-device STATIC ${mock_sources})
muster_torch_target(muster-mock-device)
target_link_libraries(muster-mock-device PRIVATE muster-core)
muster_test_program(rank-tests ranks
  muster::runtime muster-core muster-mock-device muster-plain-models muster-test-support)
set_target_properties(rank-tests PROPERTIES UNITY_BUILD_BATCH_SIZE 14)
configure_file(ranks/rank-tests.sh bin/rank-tests.sh COPYONLY)
# Models under a device map.
muster_test_program(offload-tests offload
  muster::runtime muster-core muster-mock-device muster-test-support GTest::gtest_main)
add_dependencies(offload-tests muster-example-big-model)
# Whole jobs, seen from outside.
muster_test_program(job-tests jobs
  muster::runtime muster-core muster-plain-models muster-test-support GTest::gtest_main)
# Plain LibTorch in one process, with no Muster linked in.
muster_test_program(oracle oracle muster-plain-models)

include(GoogleTest)
gtest_discover_tests(launcher-tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES
  PROPERTIES PROCESSORS 2 TIMEOUT 60 LABELS launcher)
gtest_discover_tests(unit-tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
  PROPERTIES PROCESSORS 2 TIMEOUT 120 ENVIRONMENT MUSTER_CPU=true)
gtest_discover_tests(offload-tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
  PROPERTIES PROCESSORS 2 TIMEOUT 120 ENVIRONMENT MUSTER_CPU=true)
add_test(NAME Offload/gpu COMMAND offload-tests --gtest_filter=OnDevices.*)
set_tests_properties(Offload/gpu PROPERTIES
  ENVIRONMENT TEST_DEVICE=gpu TIMEOUT 120 SKIP_REGULAR_EXPRESSION "there is no GPU")
gtest_discover_tests(job-tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
  PROPERTIES PROCESSORS 2 TIMEOUT 300 ENVIRONMENT MUSTER_CPU=true FIXTURES_REQUIRED oracle LABELS jobs)

# Muster's own CUDA kernels: emulated on the CPU, and on a GPU. A misaligned access traps, as there.
muster_test_program(emulator-tests emulator GTest::gtest_main)
target_sources(emulator-tests PRIVATE gpu/kernels_test.cpp ../core/kernels/gpu/kernels.cpp)
target_include_directories(emulator-tests PRIVATE "${PROJECT_SOURCE_DIR}/include")
set_source_files_properties(emulator/emulator.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON
  COMPILE_OPTIONS "-O1;-fsanitize=alignment;-fsanitize-undefined-trap-on-error")
add_test(NAME Kernels/emulated COMMAND emulator-tests)
set_tests_properties(Kernels/emulated PROPERTIES TIMEOUT 300)
if(MUSTER_HAS_NCCL)
  muster_test_program(gpu-tests gpu muster::runtime muster-core GTest::gtest_main)
  add_test(NAME Kernels/nvrtc COMMAND gpu-tests --gtest_filter=Nvrtc.*)
  add_test(NAME Kernels/gpu COMMAND gpu-tests --gtest_filter=OnGpu.*)
  set_tests_properties(Kernels/nvrtc Kernels/gpu PROPERTIES
    TIMEOUT 120 SKIP_REGULAR_EXPRESSION "there is no GPU")
endif()

# Test programs read the oracle's results from their working folder.
add_test(NAME oracle COMMAND oracle)
set_tests_properties(oracle PROPERTIES FIXTURES_SETUP oracle TIMEOUT 120)

set(rank_test_seconds 600)
if(CMAKE_BUILD_TYPE STREQUAL "Sanitized")
  set(rank_test_seconds 1200)
endif()

# scripts/test has six slots. A test takes two, and these, which never wait for long, three.
# `place` is a back end for CPUs, the mock of a GPU, or a real one.
function(add_rank_test place name ranks filter)
  string(APPEND filter ":*PastTwoBillion*")  # Each filter ends in its exclusions.
  foreach(suite Toolkit Habits TensorParallel Pipeline ContextParallel)
    if(NOT name MATCHES "^${suite}")
      string(APPEND filter ":${suite}*")
    endif()
  endforeach()
  if(place STREQUAL "mock" OR place STREQUAL "gpu")
    set(variables TEST_DEVICE=${place})
  else()
    set(variables MUSTER_BACKEND=${place} MUSTER_CPU=true)
    string(APPEND filter ":OnDevice*")
  endif()
  set(test Ranks.${name}.${ranks}/${place})
  add_test(NAME ${test}
    COMMAND muster launch --timeout 60 --num-processes ${ranks} ${ARGN}
            ${CMAKE_CURRENT_BINARY_DIR}/bin/rank-tests.sh --gtest_filter=${filter})
  set_tests_properties(${test} PROPERTIES
    ENVIRONMENT "${variables}" TIMEOUT ${rank_test_seconds} FIXTURES_REQUIRED oracle
    SKIP_RETURN_CODE 77 LABELS ${place} PROCESSORS 3)
endfunction()

function(add_rank_tests place)
  foreach(ranks ${ARGN})
    # Buckets and units are made small, so that the small models of the tests have several.
    add_rank_test(${place} Ddp ${ranks} "-Fsdp*" --ddp-bucket-cap-mb 0.002)
    add_rank_test(${place} FsdpBySize ${ranks} "-Ddp*:Collectives*"
      --use-fsdp --fsdp-min-num-params 200)
  endforeach()
endfunction()

add_rank_tests(shm 1 2 3 4)
add_rank_tests(mock 1 2 3)
add_rank_tests(gpu 1 2)
if(MUSTER_HAS_TCP)
  add_rank_tests(tcp 3)
  add_rank_test(tcp Collectives 5 "Collectives*-CollectivesOf*")
endif()
if(MUSTER_HAS_MPI)
  add_rank_tests(mpi 2 3)
  add_test(NAME Ranks.Large.2/mpi
    COMMAND muster launch --cpu --backend mpi --timeout 60 --num-processes 2 bin/rank-tests.sh
            --gtest_filter=*PastTwoBillion*)
  set_tests_properties(Ranks.Large.2/mpi PROPERTIES TIMEOUT 300 RUN_SERIAL ON)
endif()
foreach(ranks 1 2 3 4)
  add_rank_test(shm FsdpNoHint ${ranks} "*Parity*-" --use-fsdp)
  # These choose each strategy by themselves.
  add_rank_test(shm Toolkit ${ranks} "Toolkit*-")
endforeach()
add_rank_test(mock Toolkit 4 "Toolkit*offload:Toolkit*ddp:Toolkit*grad_op:Toolkit*ignoring-")
add_rank_test(gpu Toolkit 1 "Toolkit*-")
add_rank_test(gpu Toolkit 2 "Toolkit*-")

# What holds for any strategy, under the remaining ones.
set(general "Training*:*Parity*-")
set(units --use-fsdp --fsdp-min-num-params 200)
set(hybrid ${units} --fsdp-shard-size 2 --fsdp-sharding-strategy)
add_rank_test(shm GradOp 3 ${general} ${units} --fsdp-sharding-strategy SHARD_GRAD_OP)
add_rank_test(shm FsdpGathering 3 "-Ddp*:Collectives*" ${units} --fsdp-shared-memory false)
add_rank_test(shm Hybrid 4 ${general} ${hybrid} HYBRID_SHARD)
add_rank_test(mock Offload 2 ${general} ${units} --fsdp-offload-params true)
add_rank_test(gpu Offload 1 ${general} ${units} --fsdp-offload-params true)
if(MUSTER_HAS_MPI)
  add_rank_test(mpi HybridZero2 4 ${general} ${hybrid} HYBRID_SHARD_ZERO2)
endif()
add_rank_test(shm Habits 1 "Habits*-")
add_rank_test(shm HabitsDdp 2 "Habits*-" --ddp-bucket-cap-mb 0.002)
add_rank_test(shm HabitsFsdp 2 "Habits*-" ${units})
add_rank_test(shm HabitsSliced 2 "Habits*-" --tp-size 2)
add_rank_test(shm HabitsSlicedFsdp 4 "Habits*-" --tp-size 2 ${units})
set_property(TEST Ranks.HabitsSlicedFsdp.4/shm APPEND PROPERTY ENVIRONMENT TEST_PROGRAMS=150)

# Tensor parallelism alone, and with each kind of data parallelism.
set(sliced "TensorParallel*:*Parity*:Plans*:Porting*:FromPython*:Lora*-")
foreach(ranks 2 3 4 6)
  add_rank_test(shm TensorParallel ${ranks} ${sliced} --tp-size ${ranks})
endforeach()
add_rank_test(shm TensorParallelDdp 4 ${sliced} --ddp-bucket-cap-mb 0.002)
set_property(TEST Ranks.TensorParallelDdp.4/shm APPEND PROPERTY ENVIRONMENT TEST_TP_SIZE=2)
add_rank_test(shm TensorParallelFsdp 4 ${sliced} --tp-size 2 ${units})
add_rank_test(shm TensorParallelFsdp 6 ${sliced} --tp-size 3 --use-fsdp)
add_rank_test(mock TensorParallel 2 ${sliced} --tp-size 2)
add_rank_test(mock TensorParallelFsdp 4 ${sliced} --tp-size 2 ${units})
add_rank_test(gpu TensorParallel 2 ${sliced} --tp-size 2)
add_rank_test(gpu TensorParallelFsdp 4 ${sliced} --tp-size 2 ${units})
if(MUSTER_HAS_MPI)
  add_rank_test(mpi TensorParallelFsdp 4 ${sliced} --tp-size 2 ${units})
endif()

# Pipelines and context parallelism, alone and with the other axes.
set(staged "Pipeline*-")
foreach(ranks 1 2 3)
  add_rank_test(shm Pipeline ${ranks} ${staged} --pp-size ${ranks})
endforeach()
add_rank_test(shm PipelineDdp 4 ${staged} --pp-size 2 --ddp-bucket-cap-mb 0.002)
add_rank_test(shm PipelineFsdp 4 ${staged} --pp-size 2 ${units})
add_rank_test(shm PipelineSliced 4 ${staged} --pp-size 2 --tp-size 2)
add_rank_test(shm PipelineContext 4 ${staged} --pp-size 2 --cp-size 2)
set(ring "ContextParallel*:*Parity*:FromPython*:Lora*-")
foreach(ranks 2 3 4)
  add_rank_test(shm ContextParallel ${ranks} ${ring} --cp-size ${ranks})
endforeach()
add_rank_test(shm ContextParallelSliced 4 ${ring} --cp-size 2 --tp-size 2)
set(places mock gpu)
if(MUSTER_HAS_MPI)
  list(APPEND places mpi)
endif()
foreach(place ${places})
  add_rank_test(${place} Pipeline 2 ${staged} --pp-size 2)
  add_rank_test(${place} PipelineFsdp 4 ${staged} --pp-size 2 ${units})
  add_rank_test(${place} ContextParallelFsdp 4 ${ring} --cp-size 2 ${units})
endforeach()
if(MUSTER_HAS_TCP)
  add_rank_test(tcp PipelineSliced 4 ${staged} --pp-size 2 --tp-size 2)
endif()
add_rank_test(mock ContextParallel 4 "ContextParallel*-" --cp-size 4)

add_rank_test(shm FsdpByClass 3 "*Parity*gpt2*-"
  --use-fsdp --fsdp-transformer-layer-cls-to-wrap GPT2Block)
add_rank_test(shm FsdpOneUnit 2 "*Parity*-" --use-fsdp --fsdp-auto-wrap-policy NO_WRAP)

# Loaders and trackers, for tests/jobs and tests/peers to watch.
muster_test_program(probe probe muster-ranks)

if(MUSTER_HAS_MPI)
  # A program that uses MPI itself, for tests/jobs to watch.
  muster_test_program(mpi-host mpi_host muster-ranks muster-core $<LINK_ONLY:MPI::MPI_CXX>)
  target_include_directories(mpi-host SYSTEM PRIVATE ${MPI_CXX_INCLUDE_DIRS})
  target_compile_definitions(mpi-host PRIVATE ${MPI_CXX_COMPILE_DEFINITIONS})
endif()

# Device maps: tables and properties, and a program for tests/peers to compare with Python.
muster_test_program(device-map-tests device_maps muster-plan muster-test-support GTest::gtest_main)
gtest_discover_tests(device-map-tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
  PROPERTIES PROCESSORS 2 TIMEOUT 120)
muster_test_program(placement-probe placement
  muster::runtime muster-mock-device nlohmann_json::nlohmann_json)

add_subdirectory(fuzz)

if(CMAKE_CXX_COMPILER_LAUNCHER MATCHES "ccache$")
  add_test(NAME Build.TwoCheckoutsShareACache
    COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/ccache/check.sh ${CMAKE_COMMAND} -G ${CMAKE_GENERATOR}
            -DCMAKE_MAKE_PROGRAM=${CMAKE_MAKE_PROGRAM} -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER}
            -DCMAKE_CXX_COMPILER_LAUNCHER=${CMAKE_CXX_COMPILER_LAUNCHER})
  set_tests_properties(Build.TwoCheckoutsShareACache PROPERTIES TIMEOUT 120)
endif()
