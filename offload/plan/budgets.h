#pragma once

#include <muster/device_map.h>

#include <cstdint>
#include <string>

namespace muster::offload {

/// Those of `options`, or else the free memory of this machine.
MaxMemory budgets_for(const PlanOptions& options);

/// A device that is left out has none, and the disk no limit.
std::uint64_t budget_of(const MaxMemory& budgets, const Place& place);

/// As in `236 B` and `147.24 MiB`.
std::string bytes_text(std::uint64_t bytes);
/// As `parse_max_memory` reads it, rounded up: `cpu=148MiB`.
std::string budget_text(const Place& place, std::uint64_t bytes);

}  // namespace muster::offload
