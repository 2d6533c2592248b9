#pragma once

#include <muster/options.h>
#include <torch/nn/module.h>

#include <memory>
#include <unordered_map>

#include "core/autograd/gradient_factor.h"
#include "core/model/named_tensors.h"
#include "core/model/strategy.h"
#include "fsdp/requests.h"
#include "runtime/models/distribute.h"
#include "runtime/models/frozen_base.h"
#include "runtime/models/param.h"
#include "runtime/ranks/job.h"
#include "runtime/replicas/batch_norms.h"

namespace muster::detail {

/// The models that one accelerator has prepared.
class PreparedModels {
 public:
  /// One model's tensors by name.
  struct Listing {
    core::NamedTensors named_tensors;
    /// A tied one comes with each of its names.
    std::vector<std::pair<std::string, at::Tensor>> parameters;
    bool shares_buffers;
    /// Whether it stands for tensors that an optimizer has brought.
    bool is_loose = false;
    /// As it was loaded. See Note [A checkpoint without its base].
    BaseChecksums base{};
    StagePlacement placement{};
    /// See `cp::slice_sequences_at`.
    std::shared_ptr<void> sequence_slicing{};
  };

  PreparedModels(Job& job, Settings settings);
  PreparedModels(const PreparedModels&) = delete;
  PreparedModels& operator=(const PreparedModels&) = delete;
  ~PreparedModels();

  Job& job() const { return job_; }
  const Settings& settings() const { return settings_; }
  core::ProcessGroup& process_group() const { return *job_.world; }

  /// Collective.
  void add(const torch::nn::Module& module, const PrepareOptions& options,
           const StagePlacement& placement);
  /// Makes one parameter of those that the program has tied by assigning a member. `add` does too.
  void adopt_ties(const torch::nn::Module& module);
  /// Collective. Adds tensors of no model as one more, which is replicated under any strategy.
  void add_loose(const std::vector<at::Tensor>& tensors);
  /// Collective. The same in place of the loose tensors at that place in the catalogue.
  void replace_loose(std::size_t place, const std::vector<at::Tensor>& tensors);
  void clear();
  /// In the order in which they were added.
  const std::vector<Listing>& catalogue() const { return catalogue_; }
  /// Collective. `has_collectives` is true if the graph has some of its own.
  void backward(const std::function<void()>& run, bool has_collectives);
  core::GradientFactor& gradient_factor() { return gradient_factor_; }
  const core::GradientFactor& gradient_factor() const { return gradient_factor_; }

  void set_sync(core::Sync sync);
  /// Collective. Shares the gradients that passes have kept back, and those that the program has
  /// assigned or changed.
  void share_unsynced();
  /// What has been done to the gradients since then, such as clipping, was the same on all ranks.
  void accept_gradients();
  /// `list` gives the optimizers whose options and state must be the same on all ranks.
  void watch_optimizers(std::function<Optimizers()> list) { optimizers_ = std::move(list); }
  /// Collective. Makes the replicas agree, or throws. The optimizers' too, if they are to be saved.
  void before_save(bool with_optimizers);
  void clear_unsynced(const at::Tensor& trained);
  void scale_gradients(double factor);
  /// How many gradients have ever come for it on this rank.
  std::uint64_t gradients_seen(const at::Tensor& trained) const;
  /// The trained tensors of the parameters that show a gradient.
  std::vector<at::Tensor> with_gradients() const;
  /// All that a program can reach: those of the parameters, and those of their shards.
  std::vector<at::Tensor> shown_gradients() const;
  /// Collective.
  void average_replicas();

  /// Null if the tensor is whole on this rank.
  const core::Shard* shard_of(const at::Tensor& tensor) const;
  /// Collective. Of those parameters, as they are now.
  BaseChecksums checksums_of(const Listing& model, const std::vector<std::string>& names) const {
    return base_checksums(process_group(), model.named_tensors,
                          std::bind_front(&PreparedModels::shard_of, this), names);
  }
  /// The one with which to exchange that model's shards.
  core::ProcessGroup& process_group_for(const core::NamedTensors& named_tensors) const;
  /// The tensor that has the gradient and takes the step: the parameter's shard if it has one, else
  /// itself. A shard gives itself too. Throws for a tensor of no prepared model.
  at::Tensor trained_tensor(const at::Tensor& parameter) const;
  /// Whether it was a parameter until its member was assigned another. It is trained as that one.
  bool is_orphan(const at::Tensor& tensor) const {
    return orphans_.contains(tensor.unsafeGetTensorImpl()) &&
           !known_.contains(tensor.unsafeGetTensorImpl());
  }
  /// Whether it is a prepared parameter, or the shard of one.
  bool knows(const at::Tensor& tensor) const {
    return known_.contains(tensor.unsafeGetTensorImpl());
  }
  const at::Tensor& parameter_of(const at::Tensor& trained) const {
    return param_of(trained).tensor;
  }
  bool is_shard(const at::Tensor& trained) const { return !parameter_of(trained).is_same(trained); }
  /// Those of all parameters.
  std::vector<at::Tensor> trained_tensors() const;
  /// The ranks that have the other shards of the same copy. Null for a whole parameter.
  core::ProcessGroup* holders_of(const at::Tensor& trained) const {
    return param_of(trained).holders;
  }
  /// All that the above gives, each once, in an order that is alike on all ranks.
  const std::vector<core::ProcessGroup*>& holder_groups() const { return holder_groups_; }
  /// The first pipeline rank that holds it. Empty if it is of no pipeline.
  std::optional<int> stage_of(const at::Tensor& trained) const;
  fsdp::Requests& requests() const { return requests_; }
  /// The ranks that read different data.
  core::ProcessGroup& data_parallel() const { return job_.data_parallel(); }
  /// Where the shards of gradients are: on the device, unless they are offloaded.
  c10::Device optimizer_device() const;
  void settle_gradients();
  /// Makes the shards show what has been written to held parameters.
  void settle_held() const;
  /// Collective. Tells autograd and the strategies that an optimizer changed these trained tensors.
  void note_step(const std::vector<at::Tensor>& trained);
  /// Collective.
  std::shared_ptr<void> hold(const at::Tensor& parameter);
  /// Collective.
  void run_uneven(const std::function<void()>& body);
  /// Collective. Where units may be skipped, what is written to a whole parameter reaches its
  /// shards only when the ranks meet.
  void settle_writes_on_request();

 private:
  using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
  struct Orphan {
    /// Keeps its address from being used again, and not its memory.
    WeakTensor tensor;
    at::Tensor replacement;
  };

  const Param& param_of(const at::Tensor& trained) const {
    return known_.at(trained.unsafeGetTensorImpl());
  }
  /// Null unless it is a prepared parameter, and not its shard.
  const Param* find(const at::Tensor& tensor) const;
  void add(const torch::nn::Module& module, const PrepareOptions& options,
           const StagePlacement& placement, bool is_loose);
  /// Whether there is nothing left to do. Throws if the model is prepared in part.
  bool is_prepared(const core::NamedTensors& named_tensors, const PrepareOptions& options) const;

  /// Collective. Gives all stages the buffers as the one that uses them has them.
  void share_buffers_of_stages() const;
  /// Collective.
  void note_new_weights(const std::vector<at::Tensor>& trained);

  Job& job_;
  Settings settings_;
  fsdp::Requests& requests_;
  core::GradientFactor gradient_factor_;
  BatchNorms batch_norms_;
  std::function<Optimizers()> optimizers_ = [] { return Optimizers(); };
  std::vector<Listing> catalogue_;
  std::vector<at::Tensor> parameters_;
  /// One for each strategy. See `distribute`.
  std::vector<std::unique_ptr<DistributedModel>> models_;
  /// See Note [One model goes first].
  bool has_first_ = false;
  bool pass_has_collectives_ = false;
  /// From each prepared parameter, and from its shard, to that parameter.
  std::unordered_map<const void*, Param> known_;
  std::vector<core::ProcessGroup*> holder_groups_;
  std::unordered_map<const void*, Orphan> orphans_;
};

}  // namespace muster::detail
