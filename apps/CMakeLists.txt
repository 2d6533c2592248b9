add_executable(muster muster/main.cpp)
muster_target(muster)
target_link_libraries(muster PRIVATE muster-launcher CLI11::CLI11)

# Plain LibTorch: the tests' oracle links the models without the runtime.
add_library(muster-models STATIC models/gpt2.cpp models/gpt2_config.cpp)
muster_torch_target(muster-models)
target_link_libraries(muster-models PUBLIC nlohmann_json::nlohmann_json)

add_executable(muster-train
  train/arguments.cpp train/main.cpp train/model_folder.cpp train/progress.cpp
  train/token_dataset.cpp)
muster_torch_target(muster-train)
target_link_libraries(muster-train PRIVATE muster::runtime muster-models CLI11::CLI11)

# It needs CLI11 and not LibTorch, and is large enough to compile alongside the rest.
set_source_files_properties(train/arguments.cpp PROPERTIES
  SKIP_PRECOMPILE_HEADERS ON SKIP_UNITY_BUILD_INCLUSION ON)

add_executable(muster-example examples/minimal.cpp)
muster_torch_target(muster-example)
target_link_libraries(muster-example PRIVATE muster::runtime)

add_custom_target(muster-programs DEPENDS muster muster-train)
