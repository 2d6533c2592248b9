#pragma once

#include <algorithm>

#include "base/settings.h"

namespace muster::detail {

/// How many of a job's data-parallel ranks share one copy of a model, if one machine has
/// `on_one_machine` of them.
inline int shard_size_under(const Settings& settings, int data_parallel, int on_one_machine) {
  if (!settings.use_fsdp || settings.fsdp_sharding == Sharding::kNoShard) return 1;
  if (!settings.is_hybrid()) return data_parallel;
  return settings.fsdp_shard_size.value_or(std::clamp(on_one_machine, 1, data_parallel));
}

}  // namespace muster::detail
