#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>

namespace muster::inspect {

/// The sizes from which `muster estimate-memory` works, found from the checkpoint's headers alone.
nlohmann::json measure_units(const std::filesystem::path& checkpoint);

}  // namespace muster::inspect
