# Plain LibTorch: the tests' oracle links the models without the runtime.
add_library(muster-plain-models STATIC
  attention.cpp beam_search.cpp config_reader.cpp decoding.cpp generation.cpp generation_config.cpp
  gpt2.cpp gpt2_config.cpp language_model.cpp layers.cpp llama.cpp logits_processing.cpp resnet.cpp
  rope.cpp t5.cpp t5_config.cpp)
muster_torch_target(muster-plain-models)
target_include_directories(muster-plain-models
  PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>")
target_link_libraries(muster-plain-models PUBLIC $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)

# With their loss, Hugging Face's folders, and the files that Python saves models in.
add_library(muster-models STATIC
  hub/file_kinds.cpp hub/foreign_keys.cpp hub/input_check.cpp hub/model_file.cpp
  hub/model_files.cpp hub/model_folder.cpp hub/parameters.cpp hub/pretrained.cpp
  hub/stored_weights.cpp label_loss.cpp pipelined_model.cpp)
muster_torch_target(muster-models)
target_link_libraries(muster-models
  PUBLIC muster-plain-models muster::runtime PRIVATE muster-core muster-base)
add_library(muster::models ALIAS muster-models)
