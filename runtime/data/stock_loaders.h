#pragma once

#include "core/comm/process_group.h"

// Finds a stock loader that gives all ranks the same rows to train on. Its indices do not tell,
// since each rank may have a dataset of its own. So in two passes that such a loader feeds, a rank
// hashes the tensors that enter the graph, other than noise, and the ranks compare the result.
namespace muster::detail::stock_loaders {

/// Looks at the next passes of this thread.
void watch();
void note_backward();
/// Collective. Throws if the passes that were looked at had the same rows on all ranks.
void require_own_rows(core::ProcessGroup& process_group);

}  // namespace muster::detail::stock_loaders
