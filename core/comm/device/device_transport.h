#pragma once

#include "core/comm/device/backends.h"
#include "core/comm/transport.h"

// Note [Streams]
// Each group's collectives run on a side stream, and one thread launches those of all groups in the
// order of the program. The stream waits for an event that `start` records on the caller's
// stream, and `Work::wait` makes the caller's stream wait for the collective, without stopping the
// host. The allocator hands freed memory straight back to the stream that allocated it. So a
// collective keeps its tensors until that stream has waited for it, or else until it is done.
//
// A collective between the hosts goes through the store, but has its place among the others, and
// leaves a barrier on the side stream that nobody waits for. So the watchdog follows it like any
// other, and rank 0, which may serve the store, does not leave before all have read the result.
namespace muster::core {

/// Collective. For a back end that works on a device's streams, as NCCL does. It adds what such a
/// back end lacks: every type, tensors on the CPU, and errors in place of hangs and wrong data.
std::unique_ptr<Transport> make_device_transport(c10::Device device, const Membership& membership,
                                                 device::MakeBackend make_backend,
                                                 std::unique_ptr<Rendezvous> rendezvous,
                                                 Seconds timeout);

}  // namespace muster::core
