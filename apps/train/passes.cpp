#include "apps/train/passes.h"

#include "apps/common/mesh.h"

namespace muster::train {

Passes::Passes(Accelerator& accelerator, Task& task) : accelerator_(accelerator), task_(task) {
  if (!apps::has_pipeline(accelerator)) {
    accelerator.prepare(task.model(), task.prepare_options());
    return;
  }
  Layers layers = task.layers();
  loss_is_sum_ = layers.loss_is_sum;
  pipeline_ = accelerator.prepare_pipeline(task.model(), std::move(layers), task.prepare_options());
}

BatchLoss Passes::counted_by_pipeline(const TensorMap& inputs) const {
  return {{}, std::llround(pipeline_.value().weight(inputs)), loss_is_sum_};
}

BatchLoss Passes::add_gradients(const TensorMap& batch, std::int64_t real_rows,
                                std::int64_t step_rows) {
  const TensorMap inputs = task_.inputs_for(batch, real_rows);
  auto [value, count, is_sum] = pipeline_ ? counted_by_pipeline(inputs) : task_.loss(inputs);
  if (real_rows == 0) count = 0;
  // The weighted mean of these is the sum over the whole step.
  const double factor = is_sum ? static_cast<double>(step_rows) /
                                     static_cast<double>(std::max<std::int64_t>(count, 1))
                               : 1;
  // Batches can have different numbers of labels, and each label is to count once.
  const Scope window = accelerator_.accumulate(count);
  if (pipeline_) return {pipeline_->step(inputs, factor) * factor, count};
  if (is_sum) value = value * factor;
  accelerator_.backward(value);
  return {value.detach(), count};
}

BatchLoss Passes::held_out_loss(const TensorMap& batch, std::int64_t real_rows) {
  const TensorMap inputs = task_.inputs_for(batch, real_rows);
  BatchLoss loss = pipeline_ ? counted_by_pipeline(inputs) : task_.held_out_loss(inputs);
  if (pipeline_) {
    loss.value = pipeline_->forward(inputs).at("loss");
    loss = loss.summed();
  }
  return real_rows > 0 ? loss : BatchLoss{loss.value.new_zeros({})};
}

}  // namespace muster::train
