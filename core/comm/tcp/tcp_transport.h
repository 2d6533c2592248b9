#pragma once

#include "base/seconds.h"
#include "core/comm/membership.h"
#include "core/comm/transport.h"

namespace muster::core {

/// For CPU ranks on any machines. Meets the other ranks, so all must call it.
std::unique_ptr<Transport> make_tcp_transport(const Membership& membership, Seconds timeout);

}  // namespace muster::core
