#pragma once

#include <muster/options.h>

#include "core/io/checkpoint.h"
#include "core/model/named_tensors.h"

namespace muster::core {

struct Match {
  /// By `ModelTensor::index`; null where the checkpoint has nothing.
  std::vector<const StoredTensor*> sources;
};

/// Pairs the checkpoint's tensors with the model's. Throws one error for the tensors which
/// are missing, unexpected, or of the wrong shape or kind.
Match match_checkpoint(const Checkpoint& checkpoint, const NamedTensors& model,
                       const PrepareOptions& options);

/// Whether any of the tensor's names matches any of the shell patterns.
bool has_name_like(const std::vector<std::string>& patterns, const ModelTensor& tensor);

}  // namespace muster::core
