#pragma once

#include <muster/options.h>

#include <functional>

#include "core/comm/communicator.h"
#include "core/model/inventory.h"
#include "core/model/shard.h"

namespace muster::core {

/// Collective. Streams a model to rank 0, which writes it. A tied tensor is stored under its first
/// name. `shard_of` gives null for a tensor that is whole.
void save_model(Communicator& communicator, const Inventory& model,
                const std::function<const Shard*(const at::Tensor&)>& shard_of,
                const std::filesystem::path& folder, const SaveOptions& options);

}  // namespace muster::core
