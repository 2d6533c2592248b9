#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>

namespace muster::inspect {

/// For `muster estimate-memory`, which has only the headers of some weights. The planner is given a
/// model of their shapes, whose step has next to no activations. Each case is a use, a type and a
/// number of ranks, and comes back with its bytes on CPUs, on a GPU and on that GPU's host.
nlohmann::json estimate(const std::filesystem::path& checkpoint, const nlohmann::json& cases);

}  // namespace muster::inspect
