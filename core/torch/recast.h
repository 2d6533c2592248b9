#pragma once

#include <ATen/core/Tensor.h>

namespace muster::core {

/// Makes `copy`, which is `source` in another type, hollow. It is cast again whenever an operator
/// uses it. `source` must be hollow itself. See Note [Hollow tensors].
void recast_on_use(const at::Tensor& copy, const at::Tensor& source);

}  // namespace muster::core
