add_library(muster-fuzz-parsers STATIC parsers.cpp)
muster_torch_target(muster-fuzz-parsers)
target_link_libraries(muster-fuzz-parsers PRIVATE
  muster::runtime muster-config muster-core muster::models muster-launcher muster-test-support
  nlohmann_json::nlohmann_json)

add_executable(parser-tests seeded_test.cpp)
target_link_libraries(parser-tests PRIVATE GTest::gtest_main)
gtest_discover_tests(parser-tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
  PROPERTIES PROCESSORS 2 TIMEOUT 300 ENVIRONMENT MUSTER_CPU=true)

# Only clang has libFuzzer. Without it this is compiled alone, so that it cannot fall behind.
if(CMAKE_CXX_FLAGS MATCHES "fuzzer-no-link")
  add_executable(fuzzer libfuzzer.cpp)
  target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
else()
  add_library(fuzzer OBJECT libfuzzer.cpp)
endif()

foreach(target parser-tests fuzzer)
  muster_target(${target})
  target_link_libraries(${target} PRIVATE muster-fuzz-parsers muster-base)
  set_target_properties(${target} PROPERTIES
    RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests/bin")
  add_dependencies(muster-tests ${target})
endforeach()
