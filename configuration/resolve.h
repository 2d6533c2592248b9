#pragma once

#include <filesystem>
#include <optional>

#include "configuration/document.h"

namespace muster::configuration {

/// Names a config file where no flag does.
inline constexpr const char* kFileVariable = "MUSTER_CONFIG_FILE";

/// The file that the flag or else the variable names, and else the user's own, which may not exist
/// yet. Empty if the name is `none`, or if there is no home folder.
std::optional<std::filesystem::path> chosen_file(const std::optional<std::string>& flag);
/// The same, but empty too if no file was named and the user has none.
std::optional<std::filesystem::path> file_to_read(const std::optional<std::string>& flag);
/// Where `accelerate config` saves.
std::filesystem::path accelerates_own_file();

struct Sources {
  /// TOML, or Accelerate's YAML or JSON.
  std::optional<std::filesystem::path> file;
  Layer environment;
  /// Muster's and Accelerate's.
  Document flags;
};

struct Resolution {
  Settings settings;
  /// The values that count. Other settings have their defaults.
  Layer given;
  Notices notices;
};

/// Flags come before the environment, and that before the file. A value that one of higher
/// precedence makes moot is dropped. Throws at any other conflict, naming both sides.
Resolution resolve(const Sources& sources);
/// The same for values whose levels are known.
Resolution settle(Layer given, Notices notices = {});

}  // namespace muster::configuration
