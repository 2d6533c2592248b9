#pragma once

#include "core/comm/process_group.h"
#include "core/comm/rendezvous.h"

namespace muster::core {

/// For CPU ranks on one machine. Meets the other ranks, so all must call it.
std::unique_ptr<ProcessGroup> make_shm_transport(const Membership& membership, Seconds timeout);

}  // namespace muster::core
