#include <stdexcept>

#include "core/kernels/gpu/kernels.h"
#include "core/kernels/gpu/operators.h"

namespace muster::core::gpu {

void replace_kernels(bool /*replaces*/) {}
bool uses_own_kernels() { return false; }
bool has_widening_products(c10::Device /*gpu*/, at::ScalarType /*dtype*/) { return false; }

at::Tensor score_rows(const at::Tensor& /*logits*/, const at::Tensor& /*labels*/,
                      const at::Tensor& /*factors*/, float /*smoothing*/) {
  throw std::logic_error("a build for CPUs alone has no CUDA kernels");
}

}  // namespace muster::core::gpu
