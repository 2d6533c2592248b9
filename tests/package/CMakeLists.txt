# A user's project. scripts/test-package copies it out of the checkout, with some of the examples.
cmake_minimum_required(VERSION 3.25)
project(trainer LANGUAGES CXX)

if(MUSTER_GIT_URL)
  include(FetchContent)
  FetchContent_Declare(muster GIT_REPOSITORY "${MUSTER_GIT_URL}" GIT_TAG "${MUSTER_GIT_TAG}")
  FetchContent_MakeAvailable(muster)
else()
  find_package(muster 0.1 REQUIRED)
endif()

add_library(wrong OBJECT EXCLUDE_FROM_ALL wrong.cpp)
target_link_libraries(wrong PRIVATE muster::runtime)

add_executable(tune tune.cpp)
target_link_libraries(tune PRIVATE muster::models)

enable_testing()
foreach(program minimal manual)
  add_executable(${program} ${program}.cpp)
  target_link_libraries(${program} PRIVATE muster::runtime)
  add_test(NAME ${program}
    COMMAND muster::launcher launch --cpu --num-processes 2 --use-fsdp $<TARGET_FILE:${program}>)
  set_tests_properties(${program} PROPERTIES TIMEOUT 120)
endforeach()
