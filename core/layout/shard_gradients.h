#pragma once

#include <functional>
#include <unordered_set>

#include "core/comm/process_group.h"
#include "core/tensor/storage.h"

// The gradients of shards and slices, which a program finds in an optimizer's groups.
namespace muster::core {

/// The type of a call that asks for a norm of all elements.
std::optional<double> norm_asked_for(const OperatorCall& call);
/// Collective. The norm of a tensor of which each rank of a group has a `part`.
at::Tensor norm_of_parts(ProcessGroup& process_group, const at::Tensor& part, double type);
/// Whether it changes each element of its first argument by single numbers, as clipping does.
bool rescales_or_clamps(const OperatorCall& call);

/// Watches their memory.
///
/// `grad()` there is documented as this rank's part. LibTorch's `clip_grad_norm_` cannot know that,
/// and reads it through `data()`: such a norm is completed across the ranks.
class ShardGradients final : public Provider {
 public:
  ShardGradients(ProcessGroup& holders, c10::DataPtr memory)
      : holders_(&holders), memory_(std::move(memory)) {}
  /// `holders` are the ranks that have the other parts. If the memory is watched already, they take
  /// the place of those that were given then.
  static std::shared_ptr<ShardGradients> watch(ProcessGroup& holders, const at::Tensor& tensor);

  /// One that `grad()` returns.
  void add_slot(const at::Tensor& slot) { slots_.insert(slot.unsafeGetTensorImpl()); }
  /// The sum of the numbers that the program has rescaled them by since `take_factors`.
  double factors() const { return factors_; }
  double take_factors() { return std::exchange(factors_, 0); }

  bool take_over(OperatorCall& call) override;
  void acquire(const at::Tensor& /*tensor*/) override {}

 private:
  ProcessGroup* holders_;
  c10::DataPtr memory_;
  std::unordered_set<const void*> slots_;
  /// Whether it holds the absolute values of a gradient, and not the gradient.
  bool holds_magnitudes_ = false;
  double factors_ = 0;
};

/// What a shard has in place of a gradient that a step in the backward pass has used and freed. It
/// can only be cleared. See Note [Stepping in the backward pass].
class SpentGradient final : public Provider {
 public:
  static at::Tensor make(const at::Tensor& shard, const std::string& name);
  /// Null for any other tensor.
  static std::shared_ptr<SpentGradient> of(const at::Tensor& gradient);

  explicit SpentGradient(std::string name) : name_(std::move(name)) {}

  void zero() { is_zeroed_ = true; }
  bool is_zeroed() const { return is_zeroed_; }
  [[noreturn]] void refuse_use() const;

  bool take_over(OperatorCall& call) override;
  void acquire(const at::Tensor& /*tensor*/) override { refuse_use(); }

 private:
  std::string explanation() const;

  std::string name_;
  bool is_zeroed_ = false;
};

/// Makes the shard's `grad()` throw while its parameter has a gradient that the program has
/// assigned, which is any that `is_musters` denies. The shard would show none, and so LibTorch's
/// clipping would do nothing.
void refuse_outdated_reads(const at::Tensor& shard, const at::Tensor& parameter, std::string name,
                           bool (*is_musters)(const at::Tensor& gradient));

}  // namespace muster::core
