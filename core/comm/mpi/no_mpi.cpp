#include "base/fail.h"
#include "core/comm/mpi/mpi_transport.h"

namespace muster::core {
namespace {

[[noreturn]] void fail_without_mpi() {
  fail(
      "this job needs the mpi back end, but the program was built without MPI; install Open MPI, "
      "and build again with -DMUSTER_MPI=ON");
}

}  // namespace

std::unique_ptr<Transport> make_mpi_transport(const Membership& /*membership*/,
                                              Seconds /*timeout*/) {
  fail_without_mpi();
}

Membership membership_in(int /*mpi_communicator*/, Descriptor& /*reservation*/) {
  fail_without_mpi();
}

}  // namespace muster::core
