#pragma once

#include "configuration/entries.h"

namespace muster::configuration {

/// Replaces DeepSpeed's entries, and those of the JSON file that they may name, with FSDP's. `mode`
/// is the entry that asked for DeepSpeed. With no default stage, and none named, it chooses none.
void translate_deepspeed(Entries& entries, const Entry& mode, std::optional<int> default_stage,
                         Notices& notices);

}  // namespace muster::configuration
