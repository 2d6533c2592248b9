#pragma once

#include <muster/options.h>

#include <functional>

#include "core/comm/process_group.h"
#include "core/layout/shard.h"
#include "core/model/named_tensors.h"

namespace muster::core {

/// Collective. Calls `write` on rank 0 with each piece, in order, of a tensor of which each rank
/// has the `values` that `shard` describes.
void collect_on_rank_0(ProcessGroup& process_group, const std::string& name, const Shard& shard,
                       const at::Tensor& values,
                       const std::function<void(const at::Tensor&)>& write);

/// What a tensor of that type is saved as.
at::ScalarType stored_type(at::ScalarType own, const SaveModelOptions& options);

/// Gives null for a tensor that is whole.
using ShardOf = std::function<const Shard*(const at::Tensor&)>;

/// Collective. Streams a model to rank 0, which writes it, with its adapters merged. A tied tensor
/// is stored under its first name.
void save_model(ProcessGroup& process_group, const NamedTensors& model, const ShardOf& shard_of,
                const std::filesystem::path& folder, const SaveModelOptions& options);
/// Collective. Writes the adapters alone, for PEFT.
void save_adapters(ProcessGroup& process_group, const NamedTensors& model, const ShardOf& shard_of,
                   const std::filesystem::path& folder);

}  // namespace muster::core
