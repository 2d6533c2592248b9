add_executable(muster
  muster/command_line.cpp muster/completion.cpp muster/config_commands.cpp muster/display.cpp
  muster/estimate.cpp muster/footprint.cpp muster/inspector.cpp muster/main.cpp muster/prompter.cpp
  muster/report.cpp muster/surroundings.cpp muster/terminal.cpp muster/wizard.cpp)
muster_target(muster)
target_link_libraries(muster PRIVATE
  muster-config muster-launcher CLI11::CLI11 nlohmann_json::nlohmann_json)
add_executable(muster::launcher ALIAS muster)

# What `muster` needs LibTorch for.
add_executable(muster-inspect inspect/main.cpp inspect/self_test.cpp inspect/units.cpp)
muster_torch_target(muster-inspect)
target_link_libraries(muster-inspect PRIVATE
  muster::runtime muster-core muster-fsdp nlohmann_json::nlohmann_json)
target_compile_definitions(muster-inspect PRIVATE
  MUSTER_HAS_MPI=$<IF:$<BOOL:${MUSTER_HAS_MPI}>,true,false>
  MUSTER_HAS_NCCL=$<IF:$<BOOL:${MUSTER_HAS_NCCL}>,true,false>)

# Hugging Face folders.
add_library(muster-hub STATIC
  hub/file_kinds.cpp hub/foreign_keys.cpp hub/input_check.cpp hub/model_files.cpp
  hub/model_folder.cpp hub/outputs.cpp hub/remedies.cpp hub/stored_weights.cpp)
muster_torch_target(muster-hub)
target_link_libraries(muster-hub PUBLIC muster-label-loss PRIVATE muster-core muster-base)

add_executable(muster-train
  train/arguments.cpp train/checkpoints.cpp train/fit.cpp train/main.cpp train/optimizers.cpp
  train/progress.cpp train/run_record.cpp train/token_dataset.cpp)
target_link_libraries(muster-train PRIVATE muster-base xxHash::headers)
add_executable(muster-infer
  infer/arguments.cpp infer/execution.cpp infer/main.cpp infer/placement.cpp infer/task.cpp)
foreach(program muster-train muster-infer)
  muster_torch_target(${program})
  target_link_libraries(${program} PRIVATE muster-hub CLI11::CLI11)
endforeach()

# They need CLI11 and little of LibTorch, and are large enough to compile alongside the rest.
set_source_files_properties(train/arguments.cpp infer/arguments.cpp PROPERTIES
  SKIP_PRECOMPILE_HEADERS ON SKIP_UNITY_BUILD_INCLUSION ON)

add_custom_target(muster-programs)
add_dependencies(muster-programs muster muster-inspect muster-infer muster-train)
