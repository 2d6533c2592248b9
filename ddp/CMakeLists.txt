add_library(muster-ddp STATIC ddp.cpp gradient_slot.cpp)
muster_torch_target(muster-ddp)
target_link_libraries(muster-ddp PUBLIC muster-core)
