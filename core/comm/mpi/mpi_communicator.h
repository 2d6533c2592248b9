#pragma once

#include "core/comm/communicator.h"
#include "core/comm/membership.h"
#include "settings/seconds.h"

namespace muster::core {

/// For CPU ranks on any machines. Meets the other ranks, so all must call it.
std::unique_ptr<Communicator> make_mpi_communicator(const Membership& membership, Seconds timeout);

}  // namespace muster::core
