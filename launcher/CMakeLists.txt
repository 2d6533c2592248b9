add_library(muster-launcher STATIC
  capture.cpp cores.cpp crew.cpp dry_run.cpp environment.cpp events.cpp follower.cpp gpus.cpp
  guardian.cpp hardware.cpp hostfile.cpp job.cpp leader.cpp link.cpp mpirun.cpp output.cpp plan.cpp
  process.cpp pulse.cpp python_ranks.cpp reception.cpp report.cpp seats.cpp
  secrets.cpp session.cpp verdict.cpp)
muster_target(muster-launcher)
target_link_libraries(muster-launcher
  PUBLIC muster-settings
  PRIVATE Threads::Threads nlohmann_json::nlohmann_json)
target_compile_definitions(muster-launcher
  PUBLIC MUSTER_VERSION="${PROJECT_VERSION}"
  PRIVATE MUSTER_MPIRUN="$<$<BOOL:${MUSTER_HAS_MPI}>:${MPIEXEC_EXECUTABLE}>")
