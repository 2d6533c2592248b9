#pragma once

#include "core/comm/collective.h"
#include "core/comm/shm/peers.h"

namespace muster::core::shm {

/// Tensors that are not in shared memory pass through this many bytes after the segment's header.
inline constexpr std::size_t kStagingBytes = std::size_t{1} << 20;

/// Carries out this rank's part of a collective. It calls no LibTorch operator.
void exchange(Peers& peers, const Members& members, const Collective& op);

}  // namespace muster::core::shm
