#include "core/comm/membership.h"

#include <limits>

#include "base/fail.h"
#include "base/network.h"
#include "base/slurm.h"
#include "base/text.h"

namespace muster::core {
namespace {

constexpr int kLimit = std::numeric_limits<int>::max();

/// What one launcher calls its variables.
struct Names {
  const char* size;
  const char* rank;
  const char* local_size;
  const char* local_rank;
};

constexpr Names kTorchrun{"WORLD_SIZE", "RANK", "LOCAL_WORLD_SIZE", "LOCAL_RANK"};
constexpr Names kOpenMpi{"OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK",
                         "OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"};
/// The mpirun of MPICH and of Intel MPI.
constexpr Names kHydra{"PMI_SIZE", "PMI_RANK", "MPI_LOCALNRANKS", "MPI_LOCALRANKID"};

Membership read_place(const Names& names, std::string run_id) {
  const int size = integer_variable(names.size, 1, kLimit).value_or(1);
  if (size == 1) return {};
  const auto rank = integer_variable(names.rank, 0, size - 1);
  if (!rank) {
    fail("{} asks for several ranks, but {} is not set; start the program with muster launch",
         names.size, names.rank);
  }
  return {.rank = *rank,
          .size = size,
          .local_rank = integer_variable(names.local_rank, 0, size - 1).value_or(*rank),
          .local_size = integer_variable(names.local_size, 1, size).value_or(size),
          .run_id = std::move(run_id)};
}

std::string text_of(const char* variable) { return environment_variable(variable).value_or(""); }

/// Launchers nest, as torchrun does under srun, so the innermost is asked first.
Membership find_place() {
  const auto step = slurm::current_step();
  // Batch scripts often export WORLD_SIZE, and leave the rank to the launcher that they call.
  const bool has_other =
      step || environment_variable(kOpenMpi.size) || environment_variable(kHydra.size);
  const auto size = integer_variable(kTorchrun.size, 1, kLimit);
  if (size && (*size == 1 || environment_variable(kTorchrun.rank) || !has_other)) {
    Membership place = read_place(kTorchrun, text_of("TORCHELASTIC_RUN_ID"));
    if (place.size > 1 && !environment_variable("MASTER_PORT")) {
      fail(
          "WORLD_SIZE asks for several ranks, but MASTER_PORT is not set; start the program with "
          "muster launch");
    }
    place.launcher = text_of("GROUP_RANK");
    place.launcher_serves_store = text_of("TORCHELASTIC_USE_AGENT_STORE") == "True";
    return place;
  }
  if (environment_variable(kOpenMpi.size)) return read_place(kOpenMpi, text_of("PMIX_NAMESPACE"));
  if (step && !environment_variable(kHydra.local_size)) {
    return {.rank = step->task,
            .size = step->tasks,
            .local_rank = step->local_task,
            .local_size = step->local_tasks,
            .host = step->first_host,
            .run_id = step->id};
  }
  Membership place = read_place(kHydra, "");
  // It gives the job no name, but the ranks of a machine have one parent.
  if (place.local_size == place.size) place.run_id = std::to_string(::getppid());
  return place;
}

}  // namespace

Membership Membership::from_environment() {
  Membership place = find_place();
  if (place.size == 1) return {};
  if (place.local_size == place.size) place.host = kLoopback;
  place.host = environment_variable("MASTER_ADDR").value_or(place.host);
  place.port = integer_variable("MASTER_PORT", 1, 65535).value_or(port_for_job(place.run_id));
  place.can_use_mpi = environment_variable("PMIX_RANK") == std::to_string(place.rank);
  return place;
}

}  // namespace muster::core
