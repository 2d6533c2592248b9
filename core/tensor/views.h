#pragma once

#include <ATen/core/Tensor.h>

namespace muster::core {

/// A view that `set_data` has moved elsewhere keeps its old base alive, and so that one's memory.
/// This lets go of it, unless autograd has more to remember of the view.
void forget_base(const at::Tensor& tensor);

/// Like `copy_`, but also for a destination that was made by `expand`, such as a buffer of
/// positions.
void copy_into(at::Tensor destination, at::Tensor source);

/// From its first byte in the storage to the one after its last.
std::pair<std::size_t, std::size_t> byte_span(const at::Tensor& tensor);

}  // namespace muster::core
