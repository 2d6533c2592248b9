#pragma once

#include "apps/train/task.h"

namespace muster::train {

/// The forward and backward passes of a task's model, plain or through a pipeline. Only the first
/// `real_rows` of a batch count. All calls are collective.
class Passes {
 public:
  /// Prepares the model.
  Passes(Accelerator& accelerator, Task& task);

  /// For one batch of a step that has `step_rows` in all. Returns its loss.
  BatchLoss add_gradients(const TensorMap& batch, std::int64_t real_rows, std::int64_t step_rows);
  BatchLoss held_out_loss(const TensorMap& batch, std::int64_t real_rows);

  /// The first layer of each. Empty without a pipeline.
  std::vector<std::string> stages() const {
    return pipeline_ ? pipeline_->stages() : std::vector<std::string>();
  }

 private:
  BatchLoss counted_by_pipeline(const TensorMap& inputs) const;

  Accelerator& accelerator_;
  Task& task_;
  std::optional<Pipeline> pipeline_;
  bool loss_is_sum_ = false;
};

}  // namespace muster::train
