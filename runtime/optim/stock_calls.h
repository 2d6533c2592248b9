#pragma once

#include <torch/optim/optimizer.h>

#include "runtime/optim/sharded_step.h"

// For the methods of an optimizer that Muster knows, which do what its prepared handle does.
namespace muster::detail {

/// `update` is the optimizer's own step.
at::Tensor stock_step(torch::optim::Optimizer& optimizer, const Update& update,
                      const torch::optim::Optimizer::LossClosure& closure);
void refuse_to_save_shards(const torch::optim::Optimizer& optimizer);
/// `load` is the optimizer's own.
void stock_load(torch::optim::Optimizer& optimizer, const std::function<void()>& load);

}  // namespace muster::detail
