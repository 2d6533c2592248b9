#pragma once

#include "core/comm/communicator.h"
#include "core/comm/membership.h"
#include "settings/seconds.h"

namespace muster::core {

/// How many GPUs this program can use. Always 0 if it was built for CPUs alone.
int usable_gpus();

/// Makes this rank's GPU the current one, and meets the other ranks, so all must call it.
std::unique_ptr<Communicator> make_nccl_communicator(const Membership& membership, Seconds timeout);

}  // namespace muster::core
