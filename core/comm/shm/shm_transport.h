#pragma once

#include "core/comm/rendezvous.h"
#include "core/comm/transport.h"

namespace muster::core {

/// For CPU ranks on one machine. Meets the other ranks, so all must call it.
std::unique_ptr<Transport> make_shm_transport(const Membership& membership, Seconds timeout);

}  // namespace muster::core
