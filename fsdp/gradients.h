#pragma once

#include "core/comm/mesh.h"
#include "core/layout/shard_gradients.h"
#include "core/model/strategy.h"
#include "fsdp/common_gradients.h"
#include "fsdp/gradient_access.h"

namespace muster::fsdp {

/// The gradients of one flat parameter: whole while the backward pass is in its unit, then sharded.
class FlatParameterGradients {
 public:
  /// Collective. `offload` is null unless the shards lie on the CPU.
  FlatParameterGradients(const core::DataParallelGroups& groups, const Options& options,
                         OffloadStreams* offload, const FlatParameter& flat_param);

  /// What an earlier pass has collected and not reduced stays only if it is wanted.
  void start_pass(bool keeps_collected);
  /// `is_reduced_soon`: in this pass.
  void add(std::size_t member, const core::NewGradient& gradient, bool is_reduced_soon);
  bool has_unreduced() const;
  bool is_used(std::size_t member) const { return states_[member].is_used; }
  /// Collective. Adds the average of what the ranks have collected to the shards' gradients.
  /// Offloaded ones have it after `OffloadStreams::finish_downloads`.
  core::Work reduce(const core::Sync& sync);
  /// Once reductions are done: gives a member's shard its gradient, as some rank used it.
  void publish(std::size_t member);
  /// Frees the shards' gradients. See Note [Stepping in the backward pass].
  void spend();

  void scale_collected(double factor);
  void clear_collected(std::size_t member) { states_[member].is_collected = false; }

  /// See Note [Stand-in gradients]. A gradient that the program has assigned is collected, as if a
  /// pass that shared nothing had given it.
  void settle();
  bool has_assigned() const;
  // The ranks agree on what was assigned. The second returns the flags that it has not used.
  void add_assignment_flags(std::vector<std::uint8_t>& flags);
  std::span<const std::uint8_t> agree_on_assignments(std::span<const std::uint8_t> flags);
  /// After a pass that has shared all.
  void end_sharing();
  /// See `ShardGradients::take_factors`.
  double take_factors() { return watcher_ ? watcher_->take_factors() : 0; }

 private:
  struct State {
    /// The shard's part of `local_`.
    at::Tensor slot;
    /// What has been collected, if that is still autograd's own tensor.
    core::NewGradient kept;
    at::Tensor stand_in;
    std::shared_ptr<StandIn> provider;
    bool shows_stand_in = false;
    /// If the shard had a gradient when that was last settled: the slot, or a spent one.
    at::Tensor last_shard;
    /// In this pass.
    bool is_used = false;
    /// Since the last reduction.
    bool is_collected = false;
    /// Since gradients were last shared.
    bool was_assigned = false;
  };

  void make_stand_in(const Member& member, State& state);
  /// For one that is no longer the gradient.
  void leave_kept_stand_in(const Member& member, State& state);
  void collect_assigned(std::size_t member, const at::Tensor& gradient);
  void allocate_unsharded();
  /// Moves what is kept into the whole gradients.
  void store_kept(std::size_t member);
  core::Work reduce_in_place(const std::string& tag, bool accumulate);
  at::Tensor unsharded_part(std::size_t member) const;
  /// Returns whether there are earlier gradients to add to.
  bool prepare_slots();

  /// The ranks that divide the flat parameter, and those that have the same part.
  core::ProcessGroup& process_group_;
  core::ProcessGroup& replicas_;
  Options options_;
  OffloadStreams* offload_;
  const FlatParameter& flat_param_;
  std::vector<State> states_;
  at::Tensor unsharded_;
  /// Null unless the ranks add straight into each other's shards.
  std::shared_ptr<CommonMemory> common_;
  at::Tensor local_;
  /// See `core::count_as_allocated`.
  std::shared_ptr<void> counted_;
  std::shared_ptr<core::ShardGradients> watcher_;
  /// In this pass, or in one whose gradients were kept back for it.
  bool is_trainable_ = false;
  bool is_reduced_in_this_pass_ = false;
};

}  // namespace muster::fsdp
