add_subdirectory(ranks)

add_library(muster-runtime STATIC
  accelerator.cpp
  activation_checkpoint.cpp
  chrome_trace.cpp
  clipping.cpp
  distributed_model.cpp
  fused_step.cpp
  loss_scaler.cpp
  master_weights.cpp
  optimizer.cpp
  optimizer_state.cpp
  prepared_models.cpp
  profile.cpp
  profile_summary.cpp
  scheduler.cpp
  sharded_step.cpp
  training.cpp
  training_settings.cpp
  window.cpp)
muster_torch_target(muster-runtime)
target_include_directories(muster-runtime PUBLIC "${PROJECT_SOURCE_DIR}/include")
target_link_libraries(muster-runtime
  PRIVATE muster-ddp muster-fsdp $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
target_link_libraries(muster-runtime PUBLIC muster-ranks)
add_library(muster::runtime ALIAS muster-runtime)
