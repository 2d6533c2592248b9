#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <vector>

namespace muster::core {

using Tensors = std::vector<at::Tensor>;

/// Returns `function(inputs)` and keeps none of its activations. The backward pass calls it again,
/// with the random state and the autocast of this call, and leaves `buffers` as it found them.
Tensors call_with_recomputation(std::function<Tensors(const Tensors&)> function,
                                const Tensors& inputs, Tensors buffers);

}  // namespace muster::core
