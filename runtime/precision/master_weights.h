#pragma once

#include <torch/nn/module.h>

namespace muster::detail {

/// Converts trainable half-precision parameters to float32 in place, with the buffers of their
/// modules: most updates are too small for a half type to hold. Returns whether there were any.
bool make_master_weights(const torch::nn::Module& model);

}  // namespace muster::detail
