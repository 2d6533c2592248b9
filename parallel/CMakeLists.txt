# Tensor and context parallelism share the rules. No axis knows of another.
add_library(muster-parallel STATIC)
muster_torch_target(muster-parallel)
target_link_libraries(muster-parallel
  PUBLIC muster-core PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)

muster_source_group(muster-parallel slices
  rules/dispatch.cpp rules/pointwise_rule.cpp rules/product_rule.cpp rules/shape_rules.cpp
  tensor/attention_rule.cpp tensor/auto_plan.cpp tensor/own_rules.cpp tensor/plan.cpp
  tensor/tensor_parallel.cpp tensor/vocabulary.cpp
  context/attention.cpp context/blocks.cpp context/context_parallel.cpp context/ring.cpp
  context/row_rules.cpp)
muster_source_group(muster-parallel pipeline
  pipeline/balance.cpp pipeline/late_gradients.cpp pipeline/messages.cpp pipeline/other_stages.cpp
  pipeline/schedule.cpp pipeline/stage_runner.cpp pipeline/timetable.cpp)
