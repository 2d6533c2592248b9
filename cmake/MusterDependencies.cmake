# The small libraries: from the system, or from the folder that scripts/pack-dependencies made.

set(MUSTER_OFFLINE_DIR "" CACHE PATH "A folder made by scripts/pack-dependencies")

if(NOT MUSTER_OFFLINE_DIR)
  find_package(CLI11 REQUIRED)
  find_package(fmt REQUIRED)
  find_package(LibSodium REQUIRED)
  find_package(nlohmann_json REQUIRED)
  find_package(tomlplusplus REQUIRED)
  find_package(yaml-cpp REQUIRED)
  if(NOT TARGET yaml-cpp::yaml-cpp)  # Before 0.8 it has no namespace.
    add_library(yaml-cpp::yaml-cpp ALIAS yaml-cpp)
  endif()
  find_path(HWLOC_INCLUDE_DIR hwloc.h REQUIRED)
  find_library(HWLOC_LIBRARY hwloc REQUIRED)
  add_library(hwloc::hwloc UNKNOWN IMPORTED GLOBAL)
  set_target_properties(hwloc::hwloc PROPERTIES
    IMPORTED_LOCATION "${HWLOC_LIBRARY}" INTERFACE_INCLUDE_DIRECTORIES "${HWLOC_INCLUDE_DIR}")
  find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)  # Its header is all that is used.
  add_library(xxHash::headers INTERFACE IMPORTED GLOBAL)
  target_include_directories(xxHash::headers INTERFACE "${XXHASH_INCLUDE_DIR}")
  if(MUSTER_BUILD_TESTS)
    find_package(GTest REQUIRED)
  endif()
  return()
endif()

foreach(library CLI11::CLI11 fmt::fmt-header-only nlohmann_json::nlohmann_json
                tomlplusplus::tomlplusplus xxHash::headers)
  add_library(${library} INTERFACE IMPORTED GLOBAL)
  target_include_directories(${library} INTERFACE "${MUSTER_OFFLINE_DIR}/include")
endforeach()
target_compile_definitions(fmt::fmt-header-only INTERFACE FMT_HEADER_ONLY=1)

# Its own CMakeLists.txt asks for a CMake older than the newest ones accept.
file(GLOB yaml_sources "${MUSTER_OFFLINE_DIR}/yaml-cpp/src/*.cpp")
add_library(yaml-cpp STATIC EXCLUDE_FROM_ALL ${yaml_sources})
target_include_directories(yaml-cpp SYSTEM PUBLIC "${MUSTER_OFFLINE_DIR}/yaml-cpp/include")
target_compile_definitions(yaml-cpp PUBLIC YAML_CPP_STATIC_DEFINE)
# It counts on other headers to bring this one, which those of GCC 15 do not.
target_compile_options(yaml-cpp PRIVATE -w -include cstdint)
add_library(yaml-cpp::yaml-cpp ALIAS yaml-cpp)

# Its portable code, which needs nothing from its configure script.
file(GLOB_RECURSE sodium_sources "${MUSTER_OFFLINE_DIR}/libsodium/*.c")
file(GLOB hwloc_sources "${MUSTER_OFFLINE_DIR}/hwloc/src/*.c")
if(NOT sodium_sources OR NOT hwloc_sources)
  message(FATAL_ERROR "${MUSTER_OFFLINE_DIR} is incomplete. Run scripts/pack-dependencies again.")
endif()
enable_language(C)
add_library(muster-sodium STATIC ${sodium_sources})
set(sodium_headers "${MUSTER_OFFLINE_DIR}/libsodium/include")
target_include_directories(muster-sodium SYSTEM
  PUBLIC "$<BUILD_INTERFACE:${sodium_headers}>" PRIVATE "${sodium_headers}/sodium")
target_compile_definitions(muster-sodium PRIVATE CONFIGURED=1 _GNU_SOURCE)
target_compile_options(muster-sodium PRIVATE -w -fno-strict-aliasing -fno-strict-overflow)
set_target_properties(muster-sodium PROPERTIES POSITION_INDEPENDENT_CODE ON)
add_library(LibSodium::LibSodium ALIAS muster-sodium)

add_library(muster-hwloc STATIC EXCLUDE_FROM_ALL ${hwloc_sources})
target_include_directories(muster-hwloc SYSTEM PUBLIC "${MUSTER_OFFLINE_DIR}/hwloc/include")
target_compile_definitions(muster-hwloc PRIVATE
  HWLOC_INSIDE_LIBHWLOC _GNU_SOURCE RUNSTATEDIR="/run" HWLOC_PLUGINS_PATH="")
target_compile_options(muster-hwloc PRIVATE -w)
target_link_libraries(muster-hwloc PRIVATE m)
add_library(hwloc::hwloc ALIAS muster-hwloc)

if(MUSTER_BUILD_TESTS)
  set(INSTALL_GTEST OFF)
  add_subdirectory("${MUSTER_OFFLINE_DIR}/googletest" googletest EXCLUDE_FROM_ALL SYSTEM)
endif()
