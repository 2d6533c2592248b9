#include "base/fail.h"
#include "core/comm/mpi/mpi_transport.h"

namespace muster::core {

std::unique_ptr<Transport> make_mpi_transport(const Membership& /*membership*/,
                                              Seconds /*timeout*/) {
  fail(
      "this job needs the mpi back end, but the program was built without MPI; install Open MPI, "
      "and build again with -DMUSTER_MPI=ON");
}

}  // namespace muster::core
