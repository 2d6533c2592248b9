#pragma once

#include "core/tensor/storage.h"
#include "fsdp/flat_parameter.h"

// Note [Stand-in gradients]
// The real gradient of a parameter belongs to its shard. The parameter itself shows a hollow
// stand-in, which is put together from the shards for each operator that reads it, and gives its
// changes back to them. So `model->zero_grad()`, LibTorch's `clip_grad_norm_` and an optimizer that
// goes by shapes all work on it. Like any use of a sharded weight, that is collective.
namespace muster::fsdp {

/// Provides the stand-in for one parameter's gradient.
class StandIn final : public core::Provider {
 public:
  explicit StandIn(const Member& member);
  static at::Tensor make(const Member& member, const std::shared_ptr<StandIn>& provider);

  /// What this rank has collected and not yet reduced. Undefined if there is nothing.
  void set_unreduced(at::Tensor unreduced) { unreduced_ = std::move(unreduced); }
  /// For a stand-in that the program still holds when it is no longer the gradient. It goes on with
  /// a copy of `part`.
  void keep(const at::Tensor& part);
  /// Whether it has been zeroed since the last call.
  bool take_zeroing() { return std::exchange(was_zeroed_, false); }

  bool take_over(core::OperatorCall& call) override;
  void acquire(const at::Tensor& tensor) override;
  void release(bool was_written) override;

 private:
  at::Tensor own_part() const;

  core::Shard shard_;
  std::string name_;
  at::Tensor unreduced_;
  bool was_zeroed_ = false;
  // While an operator uses it.
  int users_ = 0;
  c10::Storage storage_;
  at::Tensor unsharded_;
};

/// Collective. Throws unless all ranks have rescaled their shards' gradients by the same numbers.
void require_same_factors(core::ProcessGroup& process_group, double factors);

}  // namespace muster::fsdp
