add_library(muster-fsdp STATIC
  common_gradients.cpp common_memory.cpp flat_parameter.cpp fsdp.cpp gather_plan.cpp
  gradient_access.cpp gradients.cpp reductions.cpp requests.cpp residency.cpp rewrites.cpp
  shard_memory.cpp unit_plan.cpp)
muster_torch_target(muster-fsdp)
target_link_libraries(muster-fsdp PUBLIC muster-core)
