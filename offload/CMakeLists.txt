add_library(muster-offload STATIC
  arena.cpp big_model.cpp dispatch.cpp fetcher.cpp hold.cpp placement.cpp prefetch_order.cpp
  providers.cpp scratch_file.cpp shared_storage.cpp source.cpp torchscript.cpp)
muster_torch_target(muster-offload)
target_link_libraries(muster-offload PUBLIC muster-core muster-plan PRIVATE Threads::Threads)
