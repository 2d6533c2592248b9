#pragma once

#include "runtime/prepared_models.h"

namespace muster::detail {

/// Collective. Returns the norm before clipping.
double clip_gradient_norm(PreparedModels& models, const std::vector<at::Tensor>& parameters,
                          double max_norm, double norm_type);

}  // namespace muster::detail
