#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <span>

#include "core/range.h"

// A collective's tensors as the back ends that send messages see them.
namespace muster::core {

using Bytes = std::span<std::byte>;

inline Bytes bytes_in(const at::Tensor& tensor) {
  return {static_cast<std::byte*>(tensor.mutable_data_ptr()), tensor.nbytes()};
}

inline Bytes bytes_in(const at::Tensor& tensor, Range elements) {
  return bytes_in(tensor).subspan(elements.first * tensor.itemsize(),
                                  elements.count * tensor.itemsize());
}

/// As much of that run as there is.
inline Bytes clipped(Bytes all, std::size_t start, std::size_t size) {
  start = std::min(start, all.size());
  return all.subspan(start, std::min(size, all.size() - start));
}

/// Of each rank's equal part of a tensor. The last parts may be cut short.
inline std::size_t part_bytes(const at::Tensor& tensor, std::size_t ranks) {
  return (static_cast<std::size_t>(tensor.numel()) + ranks - 1) / ranks * tensor.itemsize();
}

}  // namespace muster::core
