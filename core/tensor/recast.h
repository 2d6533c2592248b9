#pragma once

#include <ATen/core/Tensor.h>

namespace muster::core {

/// Makes `copy`, which is `source` in another type, hollow. It is cast again whenever an operator
/// uses it. `source` must be hollow itself. See Note [Hollow tensors].
void recast_on_use(const at::Tensor& copy, const at::Tensor& source);

/// Like `source.to(dtype)`, for autograd too, but the result is such a hollow copy from the start.
at::Tensor cast_on_use(const at::Tensor& source, at::ScalarType dtype);
/// Gives such a copy memory of its own for good.
void cast_now(const at::Tensor& copy);

}  // namespace muster::core
