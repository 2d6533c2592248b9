#pragma once

#include "core/comm/communicator.h"
#include "core/comm/rendezvous.h"

namespace muster::core {

/// For CPU ranks on one machine. Meets the other ranks, so all must call it.
std::unique_ptr<Communicator> make_shm_communicator(const Membership& membership, Seconds timeout);

}  // namespace muster::core
