#pragma once

#include "core/comm/mesh.h"
#include "core/model/strategy.h"
#include "runtime/replicas/optimizer_check.h"
#include "runtime/replicas/parameter_check.h"
#include "runtime/replicas/shared_buffers.h"

namespace muster::detail {

/// A strategy, connected to autograd. Whenever the ranks share its gradients, and before each step
/// and save, they also make sure that they agree on the rest. See Note [Replicas are checked].
class DistributedModel final : public core::BackwardListener {
 public:
  /// `parameters` are the strategy's, and their names are for messages, as in `'head.weight'`.
  /// `buffers` may be null.
  DistributedModel(const core::DataParallelGroups& groups, std::shared_ptr<core::Strategy> strategy,
                   const std::vector<Replicated>& parameters, bool is_fsdp,
                   std::unique_ptr<SharedBuffers> buffers);

  core::ProcessGroup& process_group() const { return process_group_; }
  core::Strategy& strategy() const { return *strategy_; }
  /// In the order in which the strategy numbers them.
  const std::vector<at::Tensor>& parameters() const { return parameters_; }
  /// Null if the parameter is whole on all ranks.
  const core::Shard* shard_of(std::size_t parameter) const;
  /// For a part of a pipeline: where each parameter lies, and how many stages add up its gradient.
  void place_on_stages(const std::vector<core::Layout>& layouts, int tied_stages);
  core::BackwardHooks& hooks() { return hooks_; }

  void set_sync(core::Sync sync);

  // These four are collective.
  void average_replicas();
  /// Before clipping or a step. `options` are lines that all ranks must have.
  void share_assigned(const std::vector<std::string>& options);
  void before_save(const Optimizers& optimizers);
  /// Gives sharded parameters that the program has written to one value in each replica.
  void settle_writes();

  /// What has been done to the gradients since `share_assigned` was the same on all ranks.
  void accept_gradients();
  /// So was a step that changed the trained tensors on these storages.
  void accept_step(const std::unordered_set<const void*>& storages);

  void backward_started() override { strategy_->backward_started(); }
  void gradients_expected(const std::vector<std::size_t>& parameters) override {
    strategy_->gradients_expected(parameters);
  }
  void gradient_arrived(std::size_t parameter, const core::NewGradient& gradient) override;
  void backward_finished() override;

 private:
  /// What one meeting of the ranks deals with, beside writes to sharded parameters.
  struct Agenda {
    const char* tag;
    /// Whether they are, even outside Local SGD.
    bool replicas_are_apart = false;
    bool checks_parameters = false;
    bool is_before_save = false;
    bool checks_buffers = false;
    bool buffers_are_due = false;
    std::vector<std::string> options{};
  };

  /// Collective. `carrier` may take the flags along in an exchange of its own.
  void meet(const Agenda& agenda, const std::function<void()>& carrier = nullptr);
  void end_turn();

  core::ProcessGroup& process_group_;
  std::shared_ptr<core::Strategy> strategy_;
  std::vector<at::Tensor> parameters_;
  /// The shards of the parameters, or else themselves.
  std::vector<Replicated> trained_;
  /// The ranks that have the same of those.
  core::ProcessGroup& replicas_;
  /// Empty if there is one replica.
  std::optional<ParameterCheck> check_;
  std::unique_ptr<SharedBuffers> buffers_;
  /// By parameter, in a pipeline.
  std::vector<core::Shard> staged_;
  int tied_stages_ = 1;
  core::Sync sync_;
  /// Whether a fingerprint has been taken, and the buffers have been shared, since the last step.
  bool has_had_turn_ = false;
  core::BackwardHooks hooks_;
};

}  // namespace muster::detail
