#pragma once

#include "base/seconds.h"
#include "core/comm/membership.h"
#include "core/comm/transport.h"

namespace muster::core {

/// How many GPUs this program can use. Always 0 if it was built for CPUs alone.
int usable_gpus();

/// Page-locked memory of just this size, which goes back to the system; LibTorch would round it up
/// to a power of two, and keep it. Null if the system refuses, or in a build for CPUs alone.
std::shared_ptr<void> allocate_pinned(c10::Device gpu, std::size_t bytes);

/// Makes this rank's GPU the current one, and meets the other ranks, so all must call it.
std::unique_ptr<Transport> make_nccl_transport(const Membership& membership, Seconds timeout);

}  // namespace muster::core
