#pragma once

#include "core/torch/recompute/provenance.h"

namespace muster::core {

/// Undoes a recomputed block's `total = total + loss`. No operator shows the assignment, but it
/// leaves two traces: nothing holds the old tensor any more, and one of its shape that was computed
/// from it lives on. That one is made equal to the old one.
class ReplacedState {
 public:
  /// For a tensor that the block reads and has not made.
  void note_outside(const at::Tensor& tensor);
  void note_result(const OperatorCall& call, const at::Tensor& result);
  /// Call it once the block's own tensors are gone.
  void restore();

 private:
  struct Descendant {
    WeakTensor tensor;
    /// Positions in `outside_`.
    std::vector<std::size_t> sources;
  };

  std::vector<at::Tensor> outside_;
  std::unordered_map<const c10::TensorImpl*, Descendant> descendants_;
};

}  // namespace muster::core
