#pragma once

#include <filesystem>
#include <memory>

#include "core/comm/process_group.h"
#include "runtime/checkpoint/fence.h"

namespace muster::state {

struct FolderLock {
  std::shared_ptr<Fence> fence;
  std::shared_ptr<void> held;
};

/// Collective. Keeps other jobs from locking a folder of checkpoints, on each disk that has one,
/// while the ranks' results live. Throws if another job has. A folder that is absent, cannot be
/// written or is one checkpoint gets no lock, since nothing can be saved there. An elastic job
/// takes the lock from its own earlier starts.
FolderLock lock_folder(core::ProcessGroup& process_group, const std::filesystem::path& folder,
                       bool makes_folder);

}  // namespace muster::state
