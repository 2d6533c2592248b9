#pragma once

#include "base/descriptor.h"
#include "base/seconds.h"
#include "core/comm/membership.h"
#include "core/comm/transport.h"

namespace muster::core {

/// For CPU ranks on any machines. Meets the other ranks, so all must call it.
std::unique_ptr<Transport> make_mpi_transport(const Membership& membership, Seconds timeout);

/// Collective. This rank's place in a communicator of the program's own, with an address and a
/// secret for the other back ends. `reservation` gets a socket that holds the port.
Membership membership_in(int mpi_communicator, Descriptor& reservation);

}  // namespace muster::core
