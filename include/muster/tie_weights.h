#pragma once

#include <torch/nn/module.h>

namespace muster {

/// Makes `parameter`, a member of `owner`, the same tensor as `source`:
///
///     muster::tie_weights(*head, head->weight, embedding->weight);
///
/// For LibTorch's own modules, plain assignment does as well. For one of your own type it would
/// leave the old tensor registered, but never used. Call it before making the optimizer.
void tie_weights(torch::nn::Module& owner, at::Tensor& parameter, const at::Tensor& source);

}  // namespace muster
