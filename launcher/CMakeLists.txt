add_library(muster-launcher STATIC
  cores.cpp environment.cpp guardian.cpp job.cpp output.cpp process.cpp report.cpp)
muster_target(muster-launcher)
target_link_libraries(muster-launcher PUBLIC muster-settings PRIVATE Threads::Threads)
