#pragma once

#include <c10/core/ScalarType.h>
#include <optional>
#include "base/settings.h"

namespace muster::fsdp {

struct Options {
  /// Whether a unit stays unsharded from the forward pass to its backward pass.
  bool keeps_units_unsharded = false;
  /// Whether the shards lie on the CPU, while the model computes on another device.
  bool offloads = false;
  /// See Note [Shards in common memory].
  bool shares_memory = true;
  /// See Note [Units on request].
  bool may_skip_units = false;
  bool forward_prefetch = true;
  BackwardPrefetch backward_prefetch = BackwardPrefetch::kPre;
  /// Autocast's type, under mixed precision. See Note [All-gathering in the half type].
  std::optional<at::ScalarType> compute_dtype{};
  /// Empty: gradients travel in their own type.
  std::optional<at::ScalarType> reduce_dtype{};
};

}  // namespace muster::fsdp
