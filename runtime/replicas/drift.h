#pragma once

#include <functional>
#include <string>
#include <vector>

#include "core/comm/process_group.h"

namespace muster::detail {

/// A tensor that each of a group of ranks has a copy of.
struct Replicated {
  std::string name;
  /// It may be undefined.
  at::Tensor tensor;
};

/// Collective. The indices of those whose bits differ among the `replicas` of any rank. It waits
/// for the device.
std::vector<std::size_t> find_different(core::ProcessGroup& process_group,
                                        core::ProcessGroup& replicas,
                                        const std::vector<Replicated>& tensors);

/// Collective. Unlike processors and thread counts round differently, which is no fault. If that is
/// all that the copies differ by, makes them equal and returns true. It waits for the device.
bool remove_rounding(core::ProcessGroup& process_group, core::ProcessGroup& replicas,
                     const Replicated& replicated);

}  // namespace muster::detail
