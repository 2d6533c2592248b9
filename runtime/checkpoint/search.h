#pragma once

#include "runtime/checkpoint/reader.h"

namespace muster::state {

/// Collective. Calls `load` with the checkpoint at `path`, or with the newest in that folder. If it
/// throws `Damaged` on all ranks, says so, adds the path to `damaged`, and tries the one before.
/// Returns false if there is no checkpoint, and throws if all are damaged.
bool load_newest(core::ProcessGroup& process_group, const std::filesystem::path& path,
                 std::set<std::filesystem::path>& damaged,
                 const std::function<void(Reader&, const std::filesystem::path&)>& load);

[[noreturn]] void fail_no_checkpoint(const std::filesystem::path& path);

}  // namespace muster::state
