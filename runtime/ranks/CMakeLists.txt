# The part of the runtime that needs no model.
add_library(muster-ranks STATIC
  ../data/batch_iterator.cpp ../data/batch_plan.cpp ../data/epoch.cpp ../data/joined_iterator.cpp
  ../data/loader.cpp ../data/loop.cpp ../data/loop_position.cpp ../data/metrics.cpp ../data/rows.cpp
  ../data/sampler.cpp ../data/stock_loaders.cpp ../data/training_input.cpp
  ../tracking/json_lines.cpp
  ../tracking/log_file.cpp ../tracking/tensorboard.cpp ../tracking/tracking.cpp
  batch_size_search.cpp job.cpp object_collectives.cpp operations.cpp partial_state.cpp
  prepared_parameters.cpp process_groups.cpp random_streams.cpp run.cpp takeover.cpp world.cpp)
muster_torch_target(muster-ranks)
target_include_directories(muster-ranks PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>")
target_link_libraries(muster-ranks
  PRIVATE muster-core Threads::Threads $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
