#pragma once

#include <torch/csrc/autograd/edge.h>

#include "core/autograd/recompute/provenance.h"

namespace muster::core {

/// What some tensors were before they were changed. It keeps none of them alive. Use it with
/// gradients off.
class UndoLog {
 public:
  /// Call it before the tensor's values, shape or storage change. The first call counts.
  void note(const at::Tensor& tensor);
  /// Notes the present state of all that the other has.
  void note_all_of(const UndoLog& other);

  bool is_empty() const { return contents_.empty(); }
  bool covers(const c10::StorageImpl* storage) const { return contents_.contains(storage); }

  /// Puts back values, shapes and storages. Autograd does not notice.
  void restore_values();
  /// Puts back versions and gradient functions, so that autograd forgets the changes too.
  void restore_history() const;
  void forget_dead();

 private:
  struct Contents {
    WeakStorage storage;
    /// All of it, in one dimension.
    at::Tensor values;
  };

  struct Identity {
    WeakTensor tensor;
    /// On the storage that it had, with the shape that it had.
    at::Tensor data;
    c10::VariableVersion counter;
    std::uint32_t version;
    torch::autograd::Edge edge;
  };

  void note_contents(const c10::Storage& storage, at::ScalarType dtype);
  void note_identity(const at::Tensor& tensor);

  std::unordered_map<const c10::StorageImpl*, Contents> contents_;
  std::vector<Identity> identities_;
};

/// Undefined if it has died.
at::Tensor locked(const WeakTensor& tensor);

}  // namespace muster::core
