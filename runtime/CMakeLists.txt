add_subdirectory(ranks)

add_library(muster-runtime STATIC
  accelerator.cpp
  clipping.cpp
  fused_step.cpp
  optimizer.cpp
  prepared_models.cpp
  sharded_step.cpp)
muster_torch_target(muster-runtime)
target_include_directories(muster-runtime PUBLIC "${PROJECT_SOURCE_DIR}/include")
target_link_libraries(muster-runtime PRIVATE muster-ddp muster-fsdp)
target_link_libraries(muster-runtime PUBLIC muster-ranks)
add_library(muster::runtime ALIAS muster-runtime)
