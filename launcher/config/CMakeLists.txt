add_library(muster-config STATIC
  accelerate.cpp accelerate_keys.cpp batch_sizes.cpp deepspeed.cpp deepspeed_file.cpp document.cpp
  entries.cpp json_document.cpp layer.cpp resolve.cpp toml_editor.cpp toml_file.cpp
  yaml_document.cpp)
muster_target(muster-config)
target_link_libraries(muster-config
  PUBLIC muster-base
  PRIVATE nlohmann_json::nlohmann_json yaml-cpp::yaml-cpp)
# Its headers alone, even where it comes as a library: toml_file.cpp says how they are compiled.
target_include_directories(muster-config SYSTEM PRIVATE
  $<TARGET_PROPERTY:tomlplusplus::tomlplusplus,INTERFACE_INCLUDE_DIRECTORIES>)
