#pragma once

#include "core/autograd/backward_hooks.h"
#include "fsdp/common_memory.h"

namespace muster::fsdp {

/// One rank's gradient for a run of a flat parameter.
struct Contribution {
  core::Range place;
  /// Contiguous, in float32. Undefined: zeros.
  core::NewGradient gradient;
};

/// Collective. A reduce-scatter with no buffer: each rank adds its contributions straight into the
/// shards in `sums`, which get their mean. They take turns at each shard, so the order of the
/// additions is fixed. A rank's own shard keeps what it had only if it `accumulates`.
core::Work reduce_into_shards(core::ProcessGroup& process_group, const std::string& tag,
                              std::shared_ptr<CommonMemory> sums, std::int64_t per_rank,
                              std::vector<Contribution> contributions, bool accumulates);

}  // namespace muster::fsdp
