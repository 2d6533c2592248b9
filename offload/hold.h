#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

namespace muster::offload {

/// Gives an offloaded tensor memory of its own, for as long as the result lives. Null for any
/// other.
std::shared_ptr<void> hold(const at::Tensor& tensor);

}  // namespace muster::offload
