#pragma once

#include <torch/optim/optimizer.h>

namespace muster::detail {

/// Steps an AdamW, an Adam or an SGD in one pass over each tensor, keeping the state where
/// LibTorch's own step does. Returns false, having done nothing, for any other optimizer, and for
/// tensors that the fused kernels do not take.
bool try_fused_step(torch::optim::Optimizer& optimizer);

}  // namespace muster::detail
