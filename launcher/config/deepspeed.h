#pragma once

#include "launcher/config/batch_sizes.h"
#include "launcher/config/entries.h"

namespace muster::configuration {

/// What was asked of DeepSpeed.
struct Zero {
  /// Empty where FSDP was asked for too, and no stage named.
  std::optional<int> stage;
  /// Where the stage came from.
  Origin origin;
  std::optional<Entry> offload;
  std::optional<BatchSizes> batch_sizes;
  /// Whether gradients are clipped though no norm was given.
  bool clips_by_default = false;

  /// What became of it in the final `layer`. Empty if it was overridden altogether.
  std::optional<std::string> warn(const Layer& layer) const;
};

/// Replaces DeepSpeed's entries, and those of the JSON file that they may name, with FSDP's. `mode`
/// is the entry that asked for DeepSpeed.
Zero translate_deepspeed(Entries& entries, const Entry& mode, Warnings& warnings);

/// The same for its offloading alone. Returns the entry that asks for some, if one does.
std::optional<Entry> translate_offload(Entries& entries);

}  // namespace muster::configuration
