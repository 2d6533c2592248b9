add_subdirectory(ranks)

add_library(muster-runtime STATIC)
muster_torch_target(muster-runtime)
muster_source_group(muster-runtime step
  accelerator.cpp step/activation_checkpoint.cpp step/clipping.cpp step/gradient_kernels.cpp
  step/training.cpp step/training_checks.cpp step/training_lists.cpp step/training_pass.cpp
  step/training_settings.cpp step/step_state.cpp step/window_weights.cpp step/zeroing.cpp
  precision/loss_scaler.cpp precision/master_weights.cpp
  profile/chrome_trace.cpp profile/device_activity.cpp profile/profile.cpp profile/profile_summary.cpp)
muster_source_group(muster-runtime step
  optim/fused_step.cpp optim/groups.cpp optim/muon.cpp optim/optimizer.cpp
  optim/optimizer_fields.cpp optim/own_gradients.cpp optim/owners.cpp optim/registry.cpp
  optim/scheduler.cpp optim/sharded_step.cpp optim/step.cpp optim/stock_calls.cpp
  optim/early_steps.cpp optim/unseen_updates.cpp optim/state/partial_step.cpp
  optim/state/state_file.cpp optim/state/state_store.cpp)
muster_source_group(muster-runtime models
  models/distribute.cpp models/distributed_model.cpp models/exported.cpp models/fsdp_units.cpp
  models/hold_weights.cpp models/late_tensors.cpp models/frozen_base.cpp models/lora.cpp
  models/preparation.cpp models/prepared_models.cpp
  models/quantize.cpp models/stage_loader.cpp models/torchscript.cpp
  pipeline/layers.cpp pipeline/placement.cpp pipeline/prepared_pipeline.cpp
  pipeline/sequential_loss.cpp
  replicas/batch_norm.cpp replicas/batch_norms.cpp replicas/drift.cpp
  replicas/optimizer_check.cpp replicas/parameter_check.cpp replicas/shared_buffers.cpp
  replicas/stragglers.cpp)
muster_source_group(muster-runtime planning
  planning/candidates.cpp planning/outline.cpp planning/peak.cpp planning/plan_training.cpp
  planning/slices.cpp planning/step_trace.cpp planning/timing.cpp)
muster_source_group(muster-runtime checkpoint
  checkpoint/accelerator_state.cpp checkpoint/adapters.cpp checkpoint/archives.cpp checkpoint/buffers.cpp
  checkpoint/packed_weights.cpp
  checkpoint/directory.cpp checkpoint/fence.cpp checkpoint/folder_lock.cpp checkpoint/load_plan.cpp
  checkpoint/loaders.cpp checkpoint/manager.cpp checkpoint/manifest.cpp checkpoint/merge.cpp
  checkpoint/optimizers.cpp checkpoint/parts.cpp checkpoint/preemption.cpp checkpoint/progress.cpp
  checkpoint/reader.cpp checkpoint/save_archive.cpp checkpoint/saver.cpp checkpoint/search.cpp
  checkpoint/shares.cpp checkpoint/sink.cpp)

target_include_directories(muster-runtime PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>")
target_link_libraries(muster-runtime
  PUBLIC muster-ranks
  PRIVATE muster-offload muster-plan muster-ddp muster-fsdp muster-parallel
          $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
add_library(muster::runtime ALIAS muster-runtime)

add_subdirectory(c)
