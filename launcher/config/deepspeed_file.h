#pragma once

#include "launcher/config/batch_sizes.h"
#include "launcher/config/entries.h"

// DeepSpeed's own JSON file.
namespace muster::configuration {

/// What the file says that no entry can hold.
struct DeepSpeedFile {
  /// Whether it has the key, if only as `auto`.
  bool has_stage = false;
  std::optional<BatchSizes> batch_sizes;
};

/// Whether it leaves the value to Accelerate.
bool is_auto(const Entry& entry);

/// Adds the values of the file that `naming` names to the entries. Throws at one that would change
/// the result and cannot be honoured, or that a flag or a variable contradicts.
DeepSpeedFile read_deepspeed_file(Entries& entries, const Entry& naming, Warnings& warnings);

}  // namespace muster::configuration
