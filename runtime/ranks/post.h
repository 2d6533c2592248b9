#pragma once

#include <muster/detail/parcel.h>

#include "core/comm/communicator.h"

// Collectives on parcels. A tensor arrives on the CPU if it left from there, and otherwise on the
// receiver's device. It never shares memory with the one that was sent.
namespace muster::detail {

/// Returns rank `source`'s parcel: on all ranks, or on `destination` alone.
Parcel send_parcel(core::Communicator& communicator, const std::string& purpose,
                   const Parcel& parcel, int source, std::optional<int> destination = {});

std::vector<Parcel> gather_parcels(core::Communicator& communicator, const std::string& purpose,
                                   const Parcel& parcel);

}  // namespace muster::detail
