add_subdirectory(config)

add_library(muster-launcher STATIC
  platform/capture.cpp platform/cores.cpp platform/events.cpp platform/gpus.cpp platform/process.cpp
  platform/reaper.cpp platform/session.cpp
  plan/hostfile.cpp plan/plan.cpp plan/python_ranks.cpp
  rendezvous/heartbeat.cpp rendezvous/link.cpp rendezvous/reception.cpp rendezvous/report.cpp
  rendezvous/secrets.cpp
  agent/environment.cpp agent/node_agent.cpp agent/output.cpp agent/worker_group.cpp
  coordinator/coordinator.cpp coordinator/mpirun.cpp coordinator/participants.cpp
  coordinator/run_result.cpp
  elastic/elastic_coordinator.cpp elastic/lease.cpp elastic/locator.cpp elastic/member.cpp
  dry_run.cpp hardware.cpp job.cpp)
muster_target(muster-launcher)
target_link_libraries(muster-launcher
  PUBLIC muster-base
  PRIVATE Threads::Threads hwloc::hwloc nlohmann_json::nlohmann_json)
target_compile_definitions(muster-launcher
  PUBLIC MUSTER_VERSION="${PROJECT_VERSION}"
  PRIVATE MUSTER_MPIRUN="$<$<BOOL:${MUSTER_HAS_MPI}>:${MPIEXEC_EXECUTABLE}>")

add_subdirectory(cli)
