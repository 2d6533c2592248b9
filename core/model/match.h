#pragma once

#include <muster/options.h>

#include "core/model/inventory.h"
#include "core/weights/checkpoint.h"

namespace muster::core {

struct Match {
  /// By `ModelTensor::index`; null where the checkpoint has nothing.
  std::vector<const StoredTensor*> sources;
  /// Buffers that the checkpoint lacks and `allow_missing` does not mention. That is no error,
  /// because LibTorch has no way to mark a buffer as computed.
  std::vector<std::string> missing_buffers;
};

/// Pairs the checkpoint's tensors with the model's. Throws one error that names every tensor which
/// is missing, unexpected, or of the wrong shape or kind.
Match match_checkpoint(const Checkpoint& checkpoint, const Inventory& model,
                       const PrepareOptions& options);

/// Tells the user of `missing_buffers`.
void mention_missing_buffers(const Match& match, const PrepareOptions& options);

/// Whether any of the tensor's names matches any of the shell patterns.
bool has_name_like(const std::vector<std::string>& patterns, const ModelTensor& tensor);

}  // namespace muster::core
