add_library(muster-configuration STATIC
  accelerate.cpp accelerate_keys.cpp deepspeed.cpp document.cpp entries.cpp layer.cpp resolve.cpp
  toml_file.cpp yaml_document.cpp)
muster_target(muster-configuration)
target_link_libraries(muster-configuration
  PUBLIC muster-settings
  PRIVATE tomlplusplus::tomlplusplus yaml-cpp::yaml-cpp)
