add_library(muster-configuration STATIC
  accelerate.cpp accelerate_keys.cpp deepspeed.cpp document.cpp entries.cpp layer.cpp resolve.cpp
  toml_file.cpp yaml_document.cpp)
muster_target(muster-configuration)
target_link_libraries(muster-configuration
  PUBLIC muster-settings
  PRIVATE yaml-cpp::yaml-cpp)
# Its headers alone, even where it comes as a library: toml_file.cpp says how they are compiled.
target_include_directories(muster-configuration SYSTEM PRIVATE
  $<TARGET_PROPERTY:tomlplusplus::tomlplusplus,INTERFACE_INCLUDE_DIRECTORIES>)
