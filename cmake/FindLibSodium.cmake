# Finds libsodium, which has no package file of its own, and defines LibSodium::LibSodium.

find_path(LibSodium_INCLUDE_DIR sodium.h)
find_library(LibSodium_LIBRARY sodium)

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(LibSodium
  REQUIRED_VARS LibSodium_LIBRARY LibSodium_INCLUDE_DIR
  REASON_FAILURE_MESSAGE "Run scripts/build, or add libsodium's folder to CMAKE_PREFIX_PATH.")

if(LibSodium_FOUND AND NOT TARGET LibSodium::LibSodium)
  add_library(LibSodium::LibSodium INTERFACE IMPORTED GLOBAL)
  target_include_directories(LibSodium::LibSodium INTERFACE "${LibSodium_INCLUDE_DIR}")
  target_link_libraries(LibSodium::LibSodium INTERFACE "${LibSodium_LIBRARY}")
endif()
