#pragma once

#include "runtime/training.h"

// Both are collective, and do nothing in the middle of an accumulation window.
namespace muster::detail {

/// Returns the norm before clipping.
double clip_gradient_norm(Training& training, const std::vector<at::Tensor>& parameters,
                          double max_norm, double norm_type);
void clip_gradient_values(Training& training, const std::vector<at::Tensor>& parameters,
                          double limit);

}  // namespace muster::detail
