#pragma once

#include <muster/device_map.h>

#include <filesystem>

namespace muster::offload {

/// Reads a JSON object of paths and places. It may stand under `device_map` or `hf_device_map` in
/// a larger one, as it does in a plan that `describe_plan` wrote.
DeviceMap read_device_map(const std::filesystem::path& file);

}  // namespace muster::offload
