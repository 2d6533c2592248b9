#pragma once

#include <optional>
#include <string>
#include <vector>

#include "launcher/config/document.h"

namespace muster::cli {

/// What `muster plan` takes beside the flags of a launch.
struct PlanRequest {
  /// Empty: what this machine has.
  std::string max_memory;
  std::string max_host_memory;
  std::optional<std::int64_t> seq_len;
  std::optional<std::int64_t> global_batch_size;
  std::optional<std::int64_t> batch_size;
  /// Empty: the system's temporary folder on disk.
  std::string offload_folder;
  bool on_gpus = false;
  bool allow_bf16 = false;
  bool allow_quantization = false;
  bool only_predicts = false;
};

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
    kPlan,
    kEstimate,
    kMerge,
    kTokenize
  };

  Action action = Action::kLaunch;
  std::optional<std::string> config_file;
  /// Those that give settings, Accelerate's included.
  configuration::Document flags;
  /// The program to launch and its arguments, or the flags of the muster-train to plan for.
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
  PlanRequest plan;
};

}  // namespace muster::cli
