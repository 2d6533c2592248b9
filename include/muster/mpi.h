#pragma once

#include <mpi.h>
#include <muster/world.h>

namespace muster {

/// Collective. The ranks of the program's own communicator, which may be a part of
/// `MPI_COMM_WORLD`. Muster's messages stay apart from the program's, and it neither starts nor
/// ends MPI.
inline World world_from_mpi(MPI_Comm communicator, const WorldSettings& settings = {}) {
  return World::from_mpi(MPI_Comm_c2f(communicator), settings);
}

}  // namespace muster
