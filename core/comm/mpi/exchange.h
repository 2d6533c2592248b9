#pragma once

#include "core/comm/collective.h"
#include "core/comm/mpi/channel.h"

namespace muster::core::mpi {

/// Carries out this rank's part of a collective. It calls no LibTorch operator. `scratch` is kept
/// between calls only so that its pages are.
void exchange(Channel& channel, const Members& members, const Collective& op,
              std::vector<std::byte>& scratch);

}  // namespace muster::core::mpi
