#include "base/fail.h"
#include "core/comm/tcp/tcp_transport.h"

namespace muster::core {

std::unique_ptr<Transport> make_tcp_transport(const Membership& /*membership*/,
                                              Seconds /*timeout*/) {
  fail(
      "this Muster was built without the tcp back end, which CPU ranks of several launchers use; "
      "build it with ZeroMQ and cppzmq, or use --backend mpi, or on one machine --backend shm");
}

}  // namespace muster::core
