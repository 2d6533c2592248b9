#include "base/fail.h"
#include "base/network.h"
#include "core/comm/mpi/channel.h"
#include "core/comm/mpi/mpi_transport.h"

namespace muster::core {
namespace {

constexpr const char* kJoiningCall = "World::from_mpi()";

void broadcast_from_first(std::string& text, MPI_Comm ranks) {
  int size = static_cast<int>(text.size());
  mpi::check(MPI_Bcast(&size, 1, MPI_INT, 0, ranks), kJoiningCall);
  text.resize(static_cast<std::size_t>(size));
  mpi::check(MPI_Bcast(text.data(), size, MPI_CHAR, 0, ranks), kJoiningCall);
}

}  // namespace

Membership membership_in(int mpi_communicator, Descriptor& reservation) {
  int has_started = 0;
  int has_ended = 0;
  MPI_Initialized(&has_started);
  MPI_Finalized(&has_ended);
  if (has_started == 0 || has_ended != 0) {
    fail("{} must be called between MPI_Init and MPI_Finalize", kJoiningCall);
  }
  MPI_Comm ranks = MPI_Comm_f2c(mpi_communicator);
  if (ranks == MPI_COMM_NULL || ranks == MPI_Comm{}) {
    fail("{} was given no communicator; call it only on the ranks that are in one", kJoiningCall);
  }
  Membership place{.can_use_mpi = true, .mpi_communicator = mpi_communicator};
  mpi::check(MPI_Comm_rank(ranks, &place.rank), kJoiningCall);
  mpi::check(MPI_Comm_size(ranks, &place.size), kJoiningCall);
  MPI_Comm machine = MPI_COMM_NULL;
  mpi::check(MPI_Comm_split_type(ranks, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &machine),
             kJoiningCall);
  MPI_Comm_rank(machine, &place.local_rank);
  MPI_Comm_size(machine, &place.local_size);
  MPI_Comm_free(&machine);

  std::string secret = Secret::random().text();
  if (place.rank == 0) {
    place.host = place.local_size == place.size ? kLoopback : host_name();
    reservation = Address::resolve(kLoopback, 0).bind();
    place.port = Address::local_end(reservation).port();
  }
  broadcast_from_first(place.host, ranks);
  broadcast_from_first(secret, ranks);
  mpi::check(MPI_Bcast(&place.port, 1, MPI_INT, 0, ranks), kJoiningCall);
  place.secret.emplace(secret);
  return place;
}

}  // namespace muster::core
