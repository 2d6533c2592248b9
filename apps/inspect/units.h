#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>

namespace muster::inspect {

/// The sizes from which `muster estimate-memory` works, found from the checkpoint's headers and
/// from what this process has taken so far.
nlohmann::json measure_units(const std::filesystem::path& checkpoint);

}  // namespace muster::inspect
