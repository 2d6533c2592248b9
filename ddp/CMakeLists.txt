add_library(muster-ddp STATIC ddp.cpp)
muster_torch_target(muster-ddp)
target_link_libraries(muster-ddp PUBLIC muster-core)
