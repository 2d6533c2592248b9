#pragma once

#include <ATen/core/Tensor.h>

#include "core/kernels/gemm_rule.h"

namespace muster::core {

/// Whether this build has the routine, and this processor can run it.
bool is_available(Gemm routine);

/// Stores the product in `result`, or adds it. All three are float32 matrices, or batches of them.
/// The operands are dense, by rows or by columns, and the result is dense by rows.
void gemm(Gemm routine, const at::Tensor& left, const at::Tensor& right, const at::Tensor& result,
          bool adds);

}  // namespace muster::core
