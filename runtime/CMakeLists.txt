add_subdirectory(ranks)

add_library(muster-runtime STATIC
  accelerator.cpp
  activation_checkpoint.cpp
  chrome_trace.cpp
  clipping.cpp
  distribute.cpp
  distributed_model.cpp
  fused_step.cpp
  gradient_kernels.cpp
  late_buffers.cpp
  loss_scaler.cpp
  master_weights.cpp
  optim/groups.cpp
  optim/muon.cpp
  optim/own_gradients.cpp
  optim/owners.cpp
  optim/registry.cpp
  optim/step.cpp
  optim/stock_calls.cpp
  optim/unseen_updates.cpp
  optimizer.cpp
  optimizer_fields.cpp
  prepared_models.cpp
  profile.cpp
  profile_summary.cpp
  scheduler.cpp
  sharded_step.cpp
  training.cpp
  training_checks.cpp
  training_pass.cpp
  training_settings.cpp
  window.cpp
  zeroing.cpp)
muster_torch_target(muster-runtime)
set_target_properties(muster-runtime PROPERTIES UNITY_BUILD_MODE GROUP)
get_target_property(training_sources muster-runtime SOURCES)
set_source_files_properties(${training_sources} PROPERTIES UNITY_GROUP training)

# What keeps the replicas alike.
set(replica_sources
  batch_norm.cpp batch_norms.cpp drift.cpp optimizer_check.cpp parameter_check.cpp
  shared_buffers.cpp)
list(TRANSFORM replica_sources PREPEND replicas/)
target_sources(muster-runtime PRIVATE ${replica_sources})
set_source_files_properties(${replica_sources} PROPERTIES UNITY_GROUP replicas)

# Checkpoints.
set(state_sources
  accelerator_state.cpp archives.cpp buffers.cpp folder_lock.cpp keeper.cpp loaders.cpp
  manifest.cpp merge.cpp optimizers.cpp parts.cpp preemption.cpp progress.cpp reader.cpp
  restoration.cpp saver.cpp search.cpp shares.cpp shelf.cpp sink.cpp)
list(TRANSFORM state_sources PREPEND state/)
target_sources(muster-runtime PRIVATE ${state_sources})
set_source_files_properties(${state_sources} PROPERTIES UNITY_GROUP state)

target_include_directories(muster-runtime PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>")
target_link_libraries(muster-runtime
  PUBLIC muster-ranks
  PRIVATE muster-offload muster-plan muster-ddp muster-fsdp muster-tensor-parallel
          $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
add_library(muster::runtime ALIAS muster-runtime)
