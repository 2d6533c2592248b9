#pragma once

#include <unordered_map>

#include "core/model/named_tensors.h"

namespace muster::core {

/// Gives a model's tensors memory on a device, in place. Tensors that share a storage still do
/// afterwards. An empty one never takes memory on the host unless its values are wanted.
class TensorPlacer {
 public:
  explicit TensorPlacer(c10::Device device) : device_(device) {}

  /// Without `keep_values`, the caller is about to overwrite it.
  void place(const ModelTensor& entry, bool keep_values);

 private:
  struct Move {
    /// Held so that its address stays its own.
    c10::Storage from;
    c10::Storage to;
  };

  c10::Device device_;
  std::unordered_map<const void*, Move> moves_;
};

}  // namespace muster::core
