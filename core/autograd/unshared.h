#pragma once

#include <ATen/core/Tensor.h>

namespace muster::core {

/// Whether nothing else has its memory. A transposed product is a view, whose base has that too.
inline bool has_one_holder(const at::Tensor& gradient) {
  if (!gradient.defined() || gradient.use_count() > 1 || gradient.layout() != at::kStrided) {
    return false;
  }
  if (!gradient.is_view()) return gradient.storage().use_count() == 1;
  return gradient.storage().use_count() == 2 && gradient._base().use_count() == 1;
}

}  // namespace muster::core
