#pragma once

#include "runtime/optim/sharded_step.h"
#include "runtime/step/training.h"

// What a call of an optimizer or a scheduler does, be it made on a handle or on the object itself.
namespace muster::detail {

/// Collective. `update` is the optimizer's own step.
at::Tensor step_optimizer(Training& training, OptimizerRecord& record, const Update& update,
                          const torch::optim::Optimizer::LossClosure& closure);
void zero_gradients(Training& training, OptimizerRecord& record, bool set_to_none);
/// For a module's `zero_grad` under accumulation, which then waits for the window's end as that of
/// its optimizers does. Returns false, and does nothing, if no optimizer lies within `parameters`.
bool zero_through_optimizers(Training& training, const std::vector<at::Tensor>& parameters,
                             bool set_to_none);

/// Whether the scheduler is to advance for this call. Each call counts, but for those that a loop
/// makes for a batch after which the weights are not updated.
bool takes_its_turn(Training& training, SchedulerRecord& scheduler,
                    const OptimizerRecord& optimizer);
/// Collective. The mean of the ranks' metrics.
float shared_metric(core::ProcessGroup& ranks, float metric);

}  // namespace muster::detail
