#pragma once

#include <muster/detail/parcel.h>

#include "core/comm/process_group.h"

// Collectives on parcels. A tensor arrives on the CPU if it left from there, and otherwise on the
// receiver's device. It never shares memory with the one that was sent.
namespace muster::detail {

/// Returns rank `source`'s parcel: on all ranks, or on `destination` alone.
Parcel send_parcel(core::ProcessGroup& process_group, const std::string& purpose,
                   const Parcel& parcel, int source, std::optional<int> destination = {});

std::vector<Parcel> gather_parcels(core::ProcessGroup& process_group, const std::string& purpose,
                                   const Parcel& parcel);

}  // namespace muster::detail
