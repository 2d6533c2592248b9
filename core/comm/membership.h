#pragma once

#include <optional>
#include <string>

#include "base/secret.h"

namespace muster::core {

/// This process's place in its job, from the variables of muster launch, torchrun, mpirun or srun.
struct Membership {
  int rank = 0;
  int size = 1;
  int local_rank = 0;
  int local_size = 1;
  /// Which of the job's launchers has started it, if that is known.
  std::string launcher{};
  /// Where the ranks meet. The host is empty if nothing says where rank 0 is.
  std::string host;
  int port = 0;
  /// Whether torchrun's own store has that port. Otherwise rank 0 takes it.
  bool launcher_serves_store = false;
  /// Tells this job from its user's others.
  std::string run_id;
  /// Whether the ranks were started in a way that lets MPI connect them.
  bool can_use_mpi = false;
  /// The program's own communicator of these ranks, as MPI numbers it for Fortran.
  std::optional<int> mpi_communicator{};
  /// Empty: the one that the environment leads to.
  std::optional<Secret> secret{};

  static Membership from_environment();
};

}  // namespace muster::core
