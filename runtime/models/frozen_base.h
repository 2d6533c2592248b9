#pragma once

#include <map>

#include "core/model/saver.h"

// Note [A checkpoint without its base]
// In a model with LoRA adapters, a checkpoint leaves out each frozen parameter that was loaded from
// a file and has the same values still. It has a checksum in its place, so that the adapters never
// go on with another base. So it does in any model for a quantised weight from a file, whose
// checksum is that of the values it was made from. Any other parameter is saved as usual.
namespace muster::detail {

/// By the parameters' names.
using BaseChecksums = std::map<std::string, std::int64_t>;

/// Collective. Before the model is loaded: the parameters that will be such a base.
std::vector<std::string> frozen_base(core::ProcessGroup& world, const core::NamedTensors& model,
                                     const PrepareOptions& options);

/// Collective, if there are any names. The result is the same however the model is sharded.
BaseChecksums base_checksums(core::ProcessGroup& world, const core::NamedTensors& model,
                             const core::ShardOf& shard_of, const std::vector<std::string>& names);

}  // namespace muster::detail
