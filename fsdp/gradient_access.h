#pragma once

#include <unordered_set>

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
  at::Tensor whole_;
};

/// Watches the memory of shards' gradients, which a program finds in an optimizer's groups.
///
/// `grad()` there is documented as this rank's part. LibTorch's `clip_grad_norm_` cannot know that,
/// and reads it through `data()`: such a norm is completed across the ranks.
class ShardGradients final : public core::Provider {
 public:
  ShardGradients(core::ProcessGroup& process_group, c10::DataPtr memory)
      : process_group_(process_group), memory_(std::move(memory)) {}
  static std::shared_ptr<ShardGradients> watch(core::ProcessGroup& process_group,
                                               const at::Tensor& tensor);

  /// One that `grad()` returns.
  void add_slot(const at::Tensor& slot) { slots_.insert(slot.unsafeGetTensorImpl()); }
  /// The sum of the numbers that the program has rescaled them by since the last call.
  double take_factors() { return std::exchange(factors_, 0); }

  bool take_over(core::OperatorCall& call) override;
  void acquire(const at::Tensor& /*tensor*/) override {}

 private:
  core::ProcessGroup& process_group_;

  c10::DataPtr memory_;
  std::unordered_set<const void*> slots_;
  /// Whether it holds the absolute values of a gradient, and not the gradient.
  bool holds_magnitudes_ = false;
  double factors_ = 0;
};

/// Makes the shard's `grad()` throw while its parameter has a gradient that the program has
/// assigned. It would show none, and so LibTorch's clipping would do nothing.
void refuse_outdated_reads(const Member& member);

/// Collective. Throws unless all ranks have rescaled their shards' gradients by the same numbers.
void require_same_factors(core::ProcessGroup& process_group, double factors);

}  // namespace muster::fsdp
