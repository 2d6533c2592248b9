#pragma once

#include <torch/optim/optimizer.h>

namespace muster::detail {

/// Steps an AdamW, an Adam or an SGD in one pass over each tensor, keeping the state where
/// LibTorch's own step does. Returns false, having done nothing, for any other optimizer, and for
/// tensors that the fused kernels do not take. If there is a `grad_scale`, a float32 scalar on the
/// device of the gradients, the same pass divides them by it first, in place.
bool try_fused_step(torch::optim::Optimizer& optimizer,
                    const std::optional<at::Tensor>& grad_scale = {});

}  // namespace muster::detail
