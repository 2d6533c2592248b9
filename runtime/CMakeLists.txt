add_library(muster-runtime STATIC
  accelerator.cpp
  batch_plan.cpp
  clipping.cpp
  fused_step.cpp
  job.cpp
  optimizer.cpp
  prepared_models.cpp
  run.cpp
  sharded_step.cpp)
muster_torch_target(muster-runtime)
target_include_directories(muster-runtime PUBLIC "${PROJECT_SOURCE_DIR}/include")
target_link_libraries(muster-runtime PRIVATE muster-ddp muster-fsdp)
add_library(muster::runtime ALIAS muster-runtime)
