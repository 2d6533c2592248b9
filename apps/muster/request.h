#pragma once

#include <optional>
#include <string>
#include <vector>

#include "configuration/document.h"

namespace muster::cli {

/// What the command line asks for.
struct Request {
  enum class Action : std::uint8_t {
    kLaunch,
    kWizard,
    kDefault,
    kShow,
    kImport,
    kEnv,
    kTest,
    kEstimate
  };

  Action action = Action::kLaunch;
  std::optional<std::string> config_file;
  /// Those that give settings, Accelerate's included.
  configuration::Document flags;
  /// The program to launch, and its arguments.
  std::vector<std::string> command;
  /// The file to import, or the model's folder.
  std::string input;
  bool dry_run = false;
  bool json = false;
  bool force = false;
  std::vector<std::string> dtypes;
  std::vector<int> rank_counts;
};

}  // namespace muster::cli
