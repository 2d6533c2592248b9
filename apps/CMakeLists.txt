# They include only <muster/...>, models/ and each other, which scripts/lint checks.

# What `muster` needs LibTorch for.
add_executable(muster-inspect inspect/estimate.cpp inspect/main.cpp inspect/self_test.cpp)
muster_torch_target(muster-inspect)
target_link_libraries(muster-inspect PRIVATE muster::runtime nlohmann_json::nlohmann_json)

add_library(muster-app-common STATIC common/outputs.cpp common/remedies.cpp common/text_helper.cpp)
muster_torch_target(muster-app-common)
target_link_libraries(muster-app-common PUBLIC muster::runtime nlohmann_json::nlohmann_json)

# The helper for text and the hub, laid out as it is installed.
configure_file(text/muster-text "${PROJECT_BINARY_DIR}/bin/muster-text" COPYONLY)
set(helper_folder "${PROJECT_BINARY_DIR}/share/muster/python")
file(MAKE_DIRECTORY "${helper_folder}")
foreach(part text/muster_text text/requirements.txt examples/export.py)
  cmake_path(GET part FILENAME name)
  file(CREATE_LINK "${CMAKE_CURRENT_SOURCE_DIR}/${part}" "${helper_folder}/${name}" SYMBOLIC)
endforeach()
file(CREATE_LINK "${PROJECT_SOURCE_DIR}/scripts/install-text" "${helper_folder}/install" SYMBOLIC)

add_executable(muster-train
  train/arguments.cpp train/batches.cpp train/checkpoints.cpp train/dataset.cpp train/exported_task.cpp
  train/file_task.cpp train/fit.cpp train/language_task.cpp train/main.cpp train/optimizers.cpp
  train/output.cpp train/passes.cpp train/plan.cpp train/progress.cpp train/run_record.cpp
  train/text_dataset.cpp train/token_dataset.cpp)
target_link_libraries(muster-train PRIVATE xxHash::headers)
add_executable(muster-infer
  infer/arguments.cpp infer/execution.cpp infer/main.cpp infer/placement.cpp
  infer/generation_task.cpp infer/task.cpp infer/text_output.cpp infer/token_input.cpp)
foreach(program muster-train muster-infer)
  muster_torch_target(${program})
  target_link_libraries(${program} PRIVATE muster-app-common muster::models CLI11::CLI11)
endforeach()

# They need CLI11 and little of LibTorch. They run once, and would be slow to optimise.
set_source_files_properties(train/arguments.cpp infer/arguments.cpp PROPERTIES
  SKIP_PRECOMPILE_HEADERS ON SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS -O0)

add_custom_target(muster-programs)
add_dependencies(muster-programs muster muster-c muster-inspect muster-infer muster-train)
