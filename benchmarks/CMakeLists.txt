add_executable(muster-bench-checks checks.cpp)
muster_torch_target(muster-bench-checks)
target_link_libraries(muster-bench-checks PRIVATE muster::runtime muster-core muster-models)
add_dependencies(muster-tests muster-bench-checks)
