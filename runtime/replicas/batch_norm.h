#pragma once

#include <string>

#include "core/comm/process_group.h"

namespace muster::detail {

/// The arguments of `batch_norm` in training. All tensors but `input` may be undefined.
struct BatchNormCall {
  at::Tensor input;
  at::Tensor weight;
  at::Tensor bias;
  at::Tensor running_mean;
  at::Tensor running_var;
  double momentum = 0;
  double eps = 0;
};

/// How the ranks meet for one batch norm.
struct BatchNormPeers {
  core::ProcessGroup* process_group = nullptr;
  /// One of its tensors, for messages.
  std::string name;
  /// Whether this rank's rows are part of the whole batch. Those that only fill a gap are not.
  bool rows_count = true;
};

/// Collective, and so is its backward pass. This rank's rows of `batch_norm` over all ranks' rows.
/// It waits for no device.
at::Tensor synchronised_batch_norm(const BatchNormCall& call, const BatchNormPeers& peers);

}  // namespace muster::detail
