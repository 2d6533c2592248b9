#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <unordered_map>
#include <vector>

namespace muster::detail {

/// One accelerator's setting for `maybe_checkpoint`. Models make that call with no accelerator at
/// hand, so a block is matched to one by the parameters that it uses. A block that uses none is
/// checkpointed if any living switch is on.
class CheckpointingSwitch {
 public:
  explicit CheckpointingSwitch(bool is_on);
  CheckpointingSwitch(const CheckpointingSwitch&) = delete;
  CheckpointingSwitch& operator=(const CheckpointingSwitch&) = delete;
  ~CheckpointingSwitch();

  void add(const std::vector<at::Tensor>& parameters);
  void clear();
  /// Whether it is on, and yet no block of its models has been checkpointed.
  bool is_unused() const { return is_on_ && !is_used_; }

  static bool any_is_on();
  /// For a tensor that a checkpointed block reads. False if it belongs to switches that are off.
  static bool note_use(const at::Tensor& tensor);

 private:
  bool is_on_;
  std::atomic<bool> is_used_ = false;
  std::unordered_map<const void*, at::Tensor> parameters_;
};

}  // namespace muster::detail
