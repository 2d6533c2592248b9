add_library(muster-fsdp STATIC
  common_memory.cpp flat_parameter.cpp fsdp.cpp gather_plan.cpp gradient_access.cpp gradients.cpp
  requests.cpp residency.cpp rewrites.cpp unit_plan.cpp)
muster_torch_target(muster-fsdp)
target_link_libraries(muster-fsdp PUBLIC muster-core)
