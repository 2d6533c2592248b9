#pragma once

#include <torch/nn/module.h>

#include <memory>

#include "core/comm/process_group.h"
#include "core/model/named_tensors.h"

// Note [Finding batch norms]
// A module's `forward` cannot be replaced, but every batch norm calls `aten::batch_norm`, which has
// no kernel of its own where autograd's would stand. Muster puts one there. It knows a prepared
// model's call by its weight or its running statistics, and passes all others on.
namespace muster::detail {

/// Synchronises the batch norms of one accelerator's models, for as long as it lives. That is only
/// while they train with gradients on, so that a rank may evaluate alone.
class BatchNorms {
 public:
  BatchNorms();
  BatchNorms(const BatchNorms&) = delete;
  BatchNorms& operator=(const BatchNorms&) = delete;
  ~BatchNorms();

  void add(core::ProcessGroup& process_group, const torch::nn::Module& model,
           const core::NamedTensors& named_tensors);
  void clear();

  /// Under Local SGD, each rank goes by its own batch.
  void set_apart(bool is_apart);
  /// And so it does while the result lives.
  [[nodiscard]] std::shared_ptr<void> pause();
  /// Whether any has been synchronised, so that backward passes may have its collectives.
  bool are_in_use() const;

  struct State;

 private:
  std::shared_ptr<State> state_;
};

}  // namespace muster::detail
