#pragma once

#include <muster/device_map.h>

#include <cstdint>

namespace muster::offload {

/// Those of `options`, or else the free memory of this machine.
MaxMemory budgets_for(const PlanOptions& options);

/// A device that is left out has none, and the disk no limit.
std::uint64_t budget_of(const MaxMemory& budgets, const Place& place);

}  // namespace muster::offload
