#pragma once

#include <ATen/core/Tensor.h>

namespace muster::core {

/// A view that `set_data` has moved elsewhere keeps its old base alive, and so that one's memory.
/// This lets go of it, unless autograd has more to remember of the view.
void forget_base(const at::Tensor& tensor);

}  // namespace muster::core
