add_library(muster-tensor-parallel STATIC
  attention_rule.cpp
  auto_plan.cpp
  dispatch.cpp
  plan.cpp
  pointwise_rule.cpp
  product_rules.cpp
  shape_rules.cpp
  tensor_parallel.cpp
  vocabulary.cpp)
muster_torch_target(muster-tensor-parallel)
target_link_libraries(muster-tensor-parallel PUBLIC muster-core)
