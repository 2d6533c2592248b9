#pragma once

#include <optional>
#include <string>
#include <vector>

#include "launcher/config/document.h"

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
    kEstimate,
    kMerge,
    kTokenize
  };

  Action action = Action::kLaunch;
  std::optional<std::string> config_file;
  /// Those that give settings, Accelerate's included.
  configuration::Document flags;
  /// The program to launch, and its arguments.
  std::vector<std::string> command;
  /// The file to import, the model's folder, or the checkpoint.
  std::string input;
  std::string output;
  std::string max_shard_size = "5GB";
  /// Empty: each tensor keeps its own.
  std::string dtype;
  std::size_t model = 0;
  bool dry_run = false;
  bool json = false;
  bool decodes = false;
  bool force = false;
  std::vector<std::string> dtypes;
  std::vector<int> rank_counts;
};

}  // namespace muster::cli
