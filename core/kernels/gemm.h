#pragma once

#include <ATen/core/Tensor.h>

#include "core/kernels/gemm_rule.h"

namespace muster::core {

/// Whether this build has the routine, and this processor can run it.
bool is_available(Gemm routine);

/// `result = beta * result + alpha * left @ right`, where `alpha` is not zero. All three are
/// float32 matrices, or batches of them. The operands are dense, by rows or by columns, and the
/// result is dense by rows. With a `beta` of zero it is not read.
void gemm(Gemm routine, const at::Tensor& left, const at::Tensor& right, const at::Tensor& result,
          float beta = 0, float alpha = 1);

}  // namespace muster::core
