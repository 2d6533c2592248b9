#pragma once

#include <torch/csrc/autograd/saved_variable_hooks.h>

#include <unordered_set>

#include "core/autograd/recompute.h"
#include "core/autograd/recompute/draws.h"
#include "core/autograd/recompute/replaced_state.h"
#include "core/autograd/recompute/undo_log.h"

namespace muster::core {

/// A tensor that autograd has saved. LibTorch checks no versions of those that go to hooks.
struct SavedValue {
  at::Tensor tensor;
  std::int64_t version = 0;

  static SavedValue of(const at::Tensor& saved);
  bool is_unchanged() const { return tensor.is_inference() || tensor._version() == version; }
};

/// Gives the value that a block saves at a position, once its call has dropped that.
using SavedValueSource = std::function<SavedValue(std::size_t)>;

/// What one call of a block did.
struct BlockTrace {
  struct Saved {
    std::size_t layout;
    std::size_t provenance;
  };

  /// A tensor from outside.
  struct Read {
    const c10::StorageImpl* storage;
    std::vector<std::int64_t> sizes;
    c10::VariableVersion counter;
    /// At the end of the call.
    std::uint32_t version = 0;
  };

  struct Result {
    std::size_t provenance;
    /// Undefined unless it has real numbers.
    at::Tensor sum;
    at::Tensor norm;
  };

  std::vector<Saved> saved;
  std::vector<Read> reads;
  std::vector<Result> results;
  std::vector<MadeTensor> made;
  Provenance provenance;
  /// Of the tensors from outside that it changed.
  UndoLog undo;

  /// Whether a later call has saved the values that this one did.
  bool is_repeated_by(const BlockTrace& later) const;
};

/// While it lives, this thread's operators are no part of any block, and have no gradient and no
/// autocast.
class OutsideBlocks {
 public:
  OutsideBlocks();
  OutsideBlocks(const OutsideBlocks&) = delete;
  OutsideBlocks& operator=(const OutsideBlocks&) = delete;
  ~OutsideBlocks();

 private:
  struct Guards;
  std::unique_ptr<Guards> guards_;
};

/// Runs a block once, and follows its operators and the tensors that autograd saves for them.
class BlockCall {
 public:
  /// For the forward pass. It is part of the call that is running on this thread, if there is one.
  BlockCall(BlockTrace& trace, DrawLog& draws, SavedValueSource source,
            std::function<void(const at::Tensor&)> on_read);
  /// For the backward pass.
  BlockCall(BlockTrace& trace, DrawLog& draws, SavedValueSource source, Assignments& assignments);

  /// Null outside `run`.
  static BlockCall* current();
  /// Whether this, or a call round it, is made for a backward pass.
  bool is_recomputation() const;

  void run(const std::function<Tensors()>& block, const Tensors& inputs);
  /// Saves a tensor as autograd would.
  std::unique_ptr<torch::autograd::SavedVariableHooks> save(const at::Tensor& tensor);
  /// Takes the saved values out of the graph.
  std::vector<SavedValue> take_saved();

 private:
  class Hooks;

  bool handle(OperatorCall& call);
  void before(const OperatorCall& call);
  void after(const OperatorCall& call, const c10::Stack& results);
  void note_read(const at::Tensor& tensor);
  void note_results(const Tensors& results);

  BlockTrace& trace_;
  BlockCall* outer_ = nullptr;
  Draws draws_;
  std::shared_ptr<const SavedValueSource> source_;
  std::function<void(const at::Tensor&)> on_read_;
  Assignments* assignments_ = nullptr;
  std::vector<std::shared_ptr<SavedValue>> saved_;
  std::unordered_set<const c10::StorageImpl*> read_;
  /// The hash of the operator that is running.
  std::optional<std::size_t> running_;
  std::size_t random_operators_ = 0;
};

}  // namespace muster::core
