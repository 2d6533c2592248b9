#pragma once

#include <muster/detail/packed_object.h>

#include "core/comm/process_group.h"

// Collectives on packed objects. A tensor arrives on the CPU if it left from there, and otherwise
// on the receiver's device. It never shares memory with the one that was sent.
namespace muster::detail {

/// Returns rank `source`'s packed object: on all ranks, or on `destination` alone.
PackedObject send_packed(core::ProcessGroup& process_group, const std::string& tag,
                         const PackedObject& given, int source,
                         std::optional<int> destination = {});

std::vector<PackedObject> gather_packed(core::ProcessGroup& process_group, const std::string& tag,
                                        const PackedObject& given);

}  // namespace muster::detail
