#pragma once

#include <filesystem>
#include <functional>
#include <optional>

#include "launcher/config/accelerate.h"
#include "launcher/config/document.h"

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

/// How many ranks a launch would start, for settings that do not say.
using RankCounter = std::function<int(const Settings&)>;

struct Sources {
  /// TOML, or Accelerate's YAML or JSON.
  std::optional<std::filesystem::path> file;
  Layer environment;
  /// Muster's and Accelerate's.
  Document flags;
  /// Empty where the settings are to serve on any machine.
  RankCounter count_ranks;
};

struct Resolution {
  Settings settings;
  /// The values that count. Other settings have their defaults.
  Layer given;
  Warnings warnings;
};

/// Flags come before the environment, and that before the file. A value that one of higher
/// precedence makes moot is dropped. Throws at any other conflict, naming both sides.
Resolution resolve(const Sources& sources);
/// The same for values whose levels are known.
Resolution settle(Translation translation, Warnings warnings = {},
                  const RankCounter& count_ranks = {});

}  // namespace muster::configuration
