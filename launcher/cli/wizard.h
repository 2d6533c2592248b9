#pragma once

#include <filesystem>

#include "launcher/config/layer.h"
#include "launcher/hardware.h"

namespace muster::cli {

/// Past a few ranks, more threads for each serve as well and need no further copies of the model.
int ranks_for_cpus(const launcher::Hardware& hardware);

/// The settings that suit this machine, with nothing else known.
configuration::Layer propose_settings(const launcher::Hardware& hardware);

/// Asks for the settings, starting from those in the file. Empty if the user will not have them
/// saved.
std::optional<configuration::Layer> run_wizard(const launcher::Hardware& hardware,
                                               const std::filesystem::path& file);

}  // namespace muster::cli
