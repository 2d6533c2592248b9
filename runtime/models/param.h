#pragma once

#include "runtime/models/distributed_model.h"

namespace muster::detail {

/// One prepared parameter. Only `PreparedModels` looks it up by its tensor; its strategy, which has
/// the state of its gradient, knows it by `index`.
struct Param {
  at::Tensor tensor;
  /// Null in a job of one rank, unless it is sharded all the same.
  DistributedModel* owner = nullptr;
  std::size_t index = 0;
  /// The ranks that have the other parts of the same copy. Null if it is whole.
  core::ProcessGroup* holders = nullptr;

  /// Its layout, and this rank's part. Null if it is whole.
  const core::Shard* shard() const { return owner != nullptr ? owner->shard_of(index) : nullptr; }
  /// The tensor that has the gradient and takes the step.
  const at::Tensor& trained() const {
    const core::Shard* part = shard();
    return part != nullptr ? part->local : tensor;
  }
};

}  // namespace muster::detail
