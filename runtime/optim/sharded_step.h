#pragma once

#include <torch/optim/optimizer.h>

#include "runtime/models/prepared_models.h"

namespace muster::detail {

/// An optimizer's own step.
using Update = std::function<at::Tensor(const torch::optim::Optimizer::LossClosure&)>;

/// Collective. Runs an optimizer's own step, on flat shards if its groups hold those.
///
/// That is exact for one that treats each element by itself. L-BFGS does not, so its sums and
/// maxima are completed across the ranks. An `ElementWise` optimizer that combines elements is
/// refused, because what it combined would be an arbitrary part of a parameter.
at::Tensor step_on_shards(const PreparedModels& models, const torch::optim::Optimizer& optimizer,
                          const Update& update,
                          const torch::optim::Optimizer::LossClosure& closure);

}  // namespace muster::detail
