find_package(GTest REQUIRED)

add_library(muster-test-support STATIC support/subprocess.cpp)
muster_target(muster-test-support)
target_link_libraries(muster-test-support PUBLIC GTest::gmock GTest::gtest)
target_compile_definitions(muster-test-support PRIVATE
  MUSTER_BIN_DIR="$<PATH:RELATIVE_PATH,${PROJECT_BINARY_DIR}/bin,${PROJECT_BINARY_DIR}/tests/bin>")

# A test program, made of all sources in a folder.
function(muster_test_program target folder)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  add_executable(${target} ${sources})
  if(folder STREQUAL "launcher")
    muster_target(${target})
  else()
    muster_torch_target(${target})
  endif()
  target_link_libraries(${target} PRIVATE ${ARGN})
  set_target_properties(${target} PROPERTIES
    RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests/bin")
  add_dependencies(muster-tests ${target})
endfunction()

add_custom_target(muster-tests)
add_dependencies(muster-tests muster-programs muster-example)

# The launcher, with shell commands for ranks.
muster_test_program(launcher-tests launcher muster-test-support muster-settings GTest::gtest_main)
# Parts of the runtime, in one process.
muster_test_program(unit-tests unit
  muster::runtime muster-fsdp muster-models muster-test-support GTest::gtest_main)
# Tests that every rank of a job runs at once.
muster_test_program(rank-tests ranks muster::runtime muster-core muster-models muster-test-support)
# Whole jobs, seen from outside.
muster_test_program(job-tests jobs
  muster::runtime muster-models muster-test-support GTest::gtest_main)
# Plain LibTorch in one process, with no Muster linked in.
muster_test_program(oracle oracle muster-models)

include(GoogleTest)
gtest_discover_tests(launcher-tests DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 60)
gtest_discover_tests(unit-tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 PROPERTIES TIMEOUT 120)
gtest_discover_tests(job-tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
  PROPERTIES TIMEOUT 300 FIXTURES_REQUIRED oracle)

# Test programs read the oracle's results from their working folder.
add_test(NAME oracle COMMAND oracle)
set_tests_properties(oracle PROPERTIES FIXTURES_SETUP oracle TIMEOUT 120)

function(add_rank_test name ranks filter)
  add_test(NAME Ranks.${name}.${ranks}
    COMMAND muster launch --cpu --timeout 60 --num-processes ${ranks} ${ARGN}
            $<TARGET_FILE:rank-tests> --gtest_filter=${filter})
  set_tests_properties(Ranks.${name}.${ranks} PROPERTIES TIMEOUT 300 FIXTURES_REQUIRED oracle)
endfunction()

foreach(ranks 1 2 3 4)
  # Buckets and units are made small, so that the small models of the tests have several.
  add_rank_test(Ddp ${ranks} "-Fsdp*" --ddp-bucket-cap-mb 0.002)
  add_rank_test(FsdpBySize ${ranks} "-Ddp*:Collectives*" --use-fsdp --fsdp-min-num-params 200)
  add_rank_test(FsdpNoHint ${ranks} "*Parity*" --use-fsdp)
endforeach()
add_rank_test(FsdpByClass 3 "*Parity*gpt2*" --use-fsdp --fsdp-transformer-layer-cls-to-wrap GPT2Block)
add_rank_test(FsdpOneUnit 2 "*Parity*" --use-fsdp --fsdp-auto-wrap-policy NO_WRAP)
