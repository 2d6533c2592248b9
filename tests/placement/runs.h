#pragma once

#include <filesystem>

namespace muster::test {

/// Runs the folder's `model.pt` on its `inputs.safetensors`, with the weights placed in each of
/// several ways. Saves the results under that way's name, and prints what the devices held as JSON.
void run_placed(const std::filesystem::path& folder);

}  // namespace muster::test
