# A user's project. scripts/test-package copies it out of the checkout, with the README's program.
cmake_minimum_required(VERSION 3.25)
project(trainer LANGUAGES CXX)

if(MUSTER_GIT_URL)
  include(FetchContent)
  FetchContent_Declare(muster GIT_REPOSITORY "${MUSTER_GIT_URL}" GIT_TAG "${MUSTER_GIT_TAG}")
  FetchContent_MakeAvailable(muster)
else()
  find_package(muster 0.1 REQUIRED)
endif()

add_executable(trainer minimal.cpp)
target_link_libraries(trainer PRIVATE muster::runtime)

enable_testing()
add_test(NAME train COMMAND muster::launcher launch --cpu --num-processes 2 --use-fsdp $<TARGET_FILE:trainer>)
set_tests_properties(train PROPERTIES TIMEOUT 120)
