#pragma once

#include <c10/core/ScalarType.h>

namespace muster::core {

/// bf16 or fp16. LibTorch's `isReducedFloatingType` takes the 8-bit types too.
constexpr bool is_half_type(c10::ScalarType dtype) {
  return dtype == c10::kBFloat16 || dtype == c10::kHalf;
}

}  // namespace muster::core
