# The small libraries: from the system, or from the folder that scripts/pack-dependencies made.

set(MUSTER_OFFLINE_DIR "" CACHE PATH "A folder made by scripts/pack-dependencies")

if(NOT MUSTER_OFFLINE_DIR)
  find_package(CLI11 REQUIRED)
  find_package(fmt REQUIRED)
  find_package(nlohmann_json REQUIRED)
  if(MUSTER_BUILD_TESTS)
    find_package(GTest REQUIRED)
  endif()
  return()
endif()

foreach(library CLI11::CLI11 fmt::fmt-header-only nlohmann_json::nlohmann_json)
  add_library(${library} INTERFACE IMPORTED GLOBAL)
  target_include_directories(${library} INTERFACE "${MUSTER_OFFLINE_DIR}/include")
endforeach()
target_compile_definitions(fmt::fmt-header-only INTERFACE FMT_HEADER_ONLY=1)
if(MUSTER_BUILD_TESTS)
  set(INSTALL_GTEST OFF)
  add_subdirectory("${MUSTER_OFFLINE_DIR}/googletest" googletest EXCLUDE_FROM_ALL SYSTEM)
endif()
