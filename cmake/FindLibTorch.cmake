# Finds LibTorch in a conda environment, a PyTorch wheel or a LibTorch archive, and defines
# LibTorch::LibTorch. Point CMAKE_PREFIX_PATH at the folder that holds include/ and lib/.
#
# LibTorch's own package file is used only if the enclosing project has loaded it: for a wheel it
# demands a CUDA toolkit, which a machine that trains on CPUs does not have.

# Gives the version of the LibTorch that was found, and the folder that holds its include/.
function(muster_read_torch version prefix)
  if(TARGET torch)
    set(folder "${TORCH_INSTALL_PREFIX}")
  else()
    cmake_path(GET LibTorch_INCLUDE_DIR PARENT_PATH folder)
  endif()
  file(GLOB headers "${folder}/include/torch/headeronly/version.h"
    "${folder}/include/torch/csrc/api/include/torch/version.h")
  set(numbers "")
  foreach(header ${headers})
    file(STRINGS "${header}" lines REGEX "#define TORCH_VERSION_(MAJOR|MINOR|PATCH) ")
    list(TRANSFORM lines REPLACE "[^0-9]" "")
    list(APPEND numbers ${lines})
  endforeach()
  list(JOIN numbers "." numbers)
  set(${version} "${numbers}" PARENT_SCOPE)
  set(${prefix} "${folder}" PARENT_SCOPE)
endfunction()

# Gives a message if the project's compiler and flags have another std::string than the LibTorch in
# that folder, and else nothing. The linker would only name a missing function, after the build.
function(muster_check_torch_abi problem prefix)
  find_library(LibTorch_C10_LIBRARY c10 HINTS "${prefix}/lib")
  get_directory_property(definitions COMPILE_DEFINITIONS)
  get_directory_property(options COMPILE_OPTIONS)
  list(TRANSFORM definitions PREPEND -D)
  list(APPEND definitions ${options})
  list(FILTER definitions INCLUDE REGEX "^(-D_GLIBCXX_USE_CXX11_ABI=.|-stdlib=[a-z+]*)$")
  try_compile(is_linked SOURCE_FROM_CONTENT abi_of_torch.cpp [[
      #include <string>
      namespace c10 { std::string demangle(const char* name); }
      int main() { return c10::demangle("i").empty(); }]]
    NO_CACHE COMPILE_DEFINITIONS ${definitions} LINK_OPTIONS "LINKER:--allow-shlib-undefined"
    LINK_LIBRARIES "${LibTorch_C10_LIBRARY}" OUTPUT_VARIABLE output)
  set(message "")
  if(NOT is_linked AND output MATCHES "undefined [^\n]*demangle")
    string(CONCAT message
      "The LibTorch in ${prefix} has another C++ ABI than this project. LibTorch's own builds use "
      "libstdc++ with its C++11 ABI, so leave out -D_GLIBCXX_USE_CXX11_ABI=0 and -stdlib=libc++.")
  endif()
  set(${problem} "${message}" PARENT_SCOPE)
endfunction()

# conda's LibTorch needs the libstdc++ that lies beside it, which is newer than most systems'.
function(muster_find_standard_library prefix)
  cmake_path(SET library NORMALIZE "${prefix}/lib/libstdc++.so.6")
  if(NOT EXISTS "${library}")
    set(library "")
  endif()
  set(LibTorch_STANDARD_LIBRARY "${library}" CACHE INTERNAL "")
endfunction()

if(TARGET torch)
  set(LibTorch_FOUND TRUE)
  muster_find_standard_library("${TORCH_INSTALL_PREFIX}")
  if(NOT TARGET LibTorch::LibTorch)
    add_library(LibTorch::LibTorch INTERFACE IMPORTED GLOBAL)
    target_link_libraries(LibTorch::LibTorch INTERFACE torch ${LibTorch_STANDARD_LIBRARY})
  endif()
  return()
endif()

find_path(LibTorch_INCLUDE_DIR torch/csrc/api/include/torch/torch.h)
find_library(LibTorch_CPU_LIBRARY torch_cpu)
find_library(LibTorch_C10_LIBRARY c10)

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(LibTorch
  REQUIRED_VARS LibTorch_CPU_LIBRARY LibTorch_C10_LIBRARY LibTorch_INCLUDE_DIR
  REASON_FAILURE_MESSAGE "Run scripts/build, or add LibTorch's folder to CMAKE_PREFIX_PATH.")

if(LibTorch_FOUND AND NOT TARGET LibTorch::LibTorch)
  add_library(LibTorch::LibTorch INTERFACE IMPORTED GLOBAL)
  target_include_directories(LibTorch::LibTorch INTERFACE
    "${LibTorch_INCLUDE_DIR}" "${LibTorch_INCLUDE_DIR}/torch/csrc/api/include")
  target_compile_features(LibTorch::LibTorch INTERFACE cxx_std_20)
  muster_find_standard_library("${LibTorch_INCLUDE_DIR}/..")
  target_link_libraries(LibTorch::LibTorch INTERFACE
    "${LibTorch_CPU_LIBRARY}" "${LibTorch_C10_LIBRARY}" ${LibTorch_STANDARD_LIBRARY})
endif()
