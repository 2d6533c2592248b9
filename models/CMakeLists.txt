# Plain LibTorch: the tests' oracle links the models without the runtime.
add_library(muster-models STATIC
  attention.cpp config_reader.cpp generation.cpp generation_config.cpp gpt2.cpp gpt2_config.cpp
  language_model.cpp layers.cpp llama.cpp logits_processing.cpp resnet.cpp rope.cpp t5.cpp
  t5_config.cpp)
muster_torch_target(muster-models)
target_link_libraries(muster-models PUBLIC nlohmann_json::nlohmann_json)

add_library(muster-label-loss STATIC label_loss.cpp)
muster_torch_target(muster-label-loss)
target_link_libraries(muster-label-loss PUBLIC muster-models muster::runtime)

# Hugging Face folders, and the files that Python saves models in.
add_library(muster-hub STATIC
  hub/file_kinds.cpp hub/foreign_keys.cpp hub/input_check.cpp hub/model_file.cpp
  hub/model_files.cpp hub/model_folder.cpp hub/parameters.cpp hub/stored_weights.cpp)
muster_torch_target(muster-hub)
target_link_libraries(muster-hub PUBLIC muster-label-loss PRIVATE muster-core muster-base)
