# Settings for Muster's own targets. None of them reaches a user's code.

function(muster_target target)
  target_compile_features(${target} PUBLIC cxx_std_20)
  target_include_directories(${target} PRIVATE "${PROJECT_SOURCE_DIR}")
  # Header-only, because PyTorch's wheels put their own version of fmt on the include path.
  target_link_libraries(${target} PRIVATE $<BUILD_INTERFACE:fmt::fmt-header-only>)
  # Leaving out a field of a designated initialiser is how callers ask for its default.
  target_compile_options(${target} PRIVATE
    -Wall -Wextra -Wshadow -Wnon-virtual-dtor -Wno-missing-field-initializers
    $<$<CXX_COMPILER_ID:Clang>:-Wreserved-identifier>
    $<$<BOOL:${MUSTER_WARNINGS_AS_ERRORS}>:-Werror>)
  # GCC 12 finds overlapping copies in plain std::string concatenation (GCC bug 105329).
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
    target_compile_options(${target} PRIVATE -Wno-restrict)
  endif()
  # Without this, ccache cannot keep a precompiled header.
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANG_AND_ID:CXX,Clang>:SHELL:-Xclang -fno-pch-timestamp>")
  target_link_libraries(${target} PRIVATE $<BUILD_INTERFACE:${LibTorch_STANDARD_LIBRARY}>)
  # Every file costs GCC and clang-tidy ten seconds in LibTorch's templates, whatever its own size, so
  # a target's files are compiled together. Names in anonymous namespaces must not clash within one.
  set_target_properties(${target} PROPERTIES
    UNITY_BUILD ON
    UNITY_BUILD_BATCH_SIZE 0
    UNITY_BUILD_RELOCATABLE ON  # So that ccache serves other checkouts too.
    CXX_EXTENSIONS OFF
    CXX_SCAN_FOR_MODULES OFF
    POSITION_INDEPENDENT_CODE ON
    RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
endfunction()

# Adds sources to a target that is too large to compile at once. Those of a group go together.
function(muster_source_group target group)
  set_target_properties(${target} PROPERTIES UNITY_BUILD_MODE GROUP)
  target_sources(${target} PRIVATE ${ARGN})
  set_source_files_properties(${ARGN} PROPERTIES UNITY_GROUP ${group})
endfunction()

# For targets that include LibTorch. They share a precompiled header, by default that of muster-pch.
function(muster_torch_target target)
  cmake_parse_arguments(PARSE_ARGV 1 given "" HEADER_OF "")
  if(NOT given_HEADER_OF)
    set(given_HEADER_OF muster-pch)
  endif()
  muster_target(${target})
  target_link_libraries(${target} PUBLIC LibTorch::LibTorch)
  # The header is only valid for files compiled alike, and CMake would give programs -fPIE.
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE OFF)
  target_compile_options(${target} PRIVATE -fPIC)
  if(NOT target STREQUAL given_HEADER_OF)
    target_precompile_headers(${target} REUSE_FROM ${given_HEADER_OF})
  endif()
endfunction()

# Takes the headers that it has beside LibTorch's and fmt's.
function(muster_precompiled_header target)
  file(CONFIGURE OUTPUT "${PROJECT_BINARY_DIR}/pch.cpp" CONTENT "")
  add_library(${target} OBJECT "${PROJECT_BINARY_DIR}/pch.cpp")
  muster_torch_target(${target} HEADER_OF ${target})
  set_target_properties(${target} PROPERTIES UNITY_BUILD OFF)
  target_precompile_headers(${target} PRIVATE <torch/torch.h> <fmt/format.h> <fmt/ranges.h> ${ARGN})
  # Clang writes absolute paths into the header, so ccache must not hand it to another build folder.
  string(MD5 folder "${PROJECT_BINARY_DIR}")
  target_compile_definitions(${target} PRIVATE $<$<CXX_COMPILER_ID:Clang>:MUSTER_PCH_OF_${folder}>)
endfunction()

muster_precompiled_header(muster-pch)
