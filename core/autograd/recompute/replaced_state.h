#pragma once

#include <mutex>

#include "core/autograd/recompute/provenance.h"

// Note [Stored tensors]
// A recomputed block repeats its assignments, such as `loss = ...` or `total = total + loss`. No
// operator shows one, but it leaves two traces: the old tensor has lost a holder, and a new one
// outlives the call. If the new one was computed from the old, or by the operator that made the old
// in another call, it is made equal to the old one.
namespace muster::core {

/// The result of an operator in a block.
struct MadeTensor {
  WeakTensor tensor;
  const void* op;
};

/// The tensors that have outlived the calls of one thread's blocks.
class StoredTensors {
 public:
  /// The two calls of one checkpoint have the same number.
  using Call = std::uint64_t;
  struct Entry {
    MadeTensor made;
    Call call;
  };

  static std::shared_ptr<StoredTensors> of_this_thread();

  Call new_call();
  void add(const std::vector<MadeTensor>& made, Call call);
  std::vector<Entry> entries();

 private:
  /// Backward passes run on other threads too.
  std::mutex mutex_;
  Call calls_ = 0;
  std::vector<Entry> entries_;
};

/// Undoes the assignments of one recomputation. See Note [Stored tensors].
class Assignments {
 public:
  Assignments(StoredTensors& stored, StoredTensors::Call call);

  /// For a tensor that the block reads and has not made.
  void note_outside(const at::Tensor& tensor);
  void note_result(const OperatorCall& call, const at::Tensor& result);
  /// Call it once the block's own tensors are gone.
  void undo(const std::vector<MadeTensor>& made);

 private:
  struct Descendant {
    WeakTensor tensor;
    /// Those of its shape that it was computed from.
    std::vector<const c10::TensorImpl*> sources;
  };

  struct Held {
    at::Tensor tensor;
    /// Before the call, this one included. Empty if it was first seen inside an operator.
    std::optional<std::size_t> holders;

    bool has_lost_holder() const;
  };

  /// Null if it has taken no tensor's place.
  const c10::TensorImpl* find_displaced(const MadeTensor& made) const;

  StoredTensors& stored_;
  StoredTensors::Call call_;
  std::vector<StoredTensors::Entry> of_others_;
  std::unordered_map<const c10::TensorImpl*, Held> held_;
  std::unordered_map<const c10::TensorImpl*, Descendant> descendants_;
};

}  // namespace muster::core
