#pragma once

#include <muster/options.h>
#include <torch/nn/module.h>

#include <memory>
#include <unordered_map>

#include "core/model/inventory.h"
#include "core/model/strategy.h"
#include "runtime/job.h"

namespace muster::detail {

/// The models that one accelerator has prepared.
class PreparedModels {
 public:
  explicit PreparedModels(Job& job);
  PreparedModels(const PreparedModels&) = delete;
  PreparedModels& operator=(const PreparedModels&) = delete;
  ~PreparedModels();

  Job& job() const { return job_; }
  core::Communicator& communicator() const { return *job_.communicator; }

  /// Collective.
  void add(const torch::nn::Module& module, const PrepareOptions& options);
  void clear();
  /// Collective.
  void backward(const at::Tensor& loss, bool retain_graph);

  /// Null if the tensor is whole on this rank.
  const core::Shard* shard_of(const at::Tensor& tensor) const;
  /// The one with which to exchange that model's shards.
  core::Communicator& communicator_for(const core::Inventory& inventory) const;
  /// The tensor that has the gradient and takes the step: the parameter's shard if it has one, else
  /// itself. A shard gives itself too. Throws for a tensor of no prepared model.
  at::Tensor trained_tensor(const at::Tensor& parameter) const;
  void settle_gradients();
  /// Collective. Tells autograd and the strategies that an optimizer changed these trained tensors.
  void note_step(const std::vector<at::Tensor>& trained);
  /// Collective.
  std::vector<std::shared_ptr<void>> hold(const std::vector<at::Tensor>& parameters);

 private:
  class Model;

  /// Whether there is nothing left to do. Throws if the model is prepared in part.
  bool is_prepared(const core::Inventory& inventory, const PrepareOptions& options) const;

  Job& job_;
  /// Those that need more than plain LibTorch, which a lone unsharded one does not.
  std::vector<std::unique_ptr<Model>> models_;
  /// From each prepared parameter, and from its shard, to that parameter.
  std::unordered_map<const void*, at::Tensor> known_;
};

}  // namespace muster::detail
