# The part of the runtime that needs no model.
add_library(muster-ranks STATIC
  ../job.cpp
  ../run.cpp
  ../data/batch_plan.cpp
  ../data/loop_position.cpp
  partial_state.cpp)
muster_torch_target(muster-ranks)
target_include_directories(muster-ranks PUBLIC "${PROJECT_SOURCE_DIR}/include")
target_link_libraries(muster-ranks PRIVATE muster-core)
