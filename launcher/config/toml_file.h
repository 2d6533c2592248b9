#pragma once

#include "launcher/config/document.h"

// Muster's own config files.
namespace muster::configuration {

/// Raise it only for a change that an older release would misread.
inline constexpr int kFormatVersion = 1;

Layer read_toml(const ConfigText& source);

/// Every setting under its help. Those that the layer lacks are commented out.
std::string toml_text(const Layer& layer);
/// Throws if a file of that name would not be read as TOML.
void check_toml_name(const std::filesystem::path& file);
/// The old file stays whole until the new one is. If it has comments, only its values change; if
/// it cannot be read, a copy is kept beside it, and the name of that is returned.
std::optional<std::filesystem::path> write_toml(const std::filesystem::path& file,
                                                const Layer& layer);

}  // namespace muster::configuration
