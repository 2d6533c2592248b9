#include "base/fail.h"
#include "core/kernels/gpu/kernels.h"
#include "core/kernels/gpu/operators.h"

namespace muster::core::gpu {

void replace_kernels(bool /*replaces*/) {}

at::Tensor score_rows(const at::Tensor& /*logits*/, const at::Tensor& /*labels*/,
                      const at::Tensor& /*factors*/, float /*smoothing*/) {
  fail(
      "linear_cross_entropy() was given tensors on a GPU, but Muster was built for CPUs alone; "
      "build it with -DMUSTER_NCCL=ON");
}

bool has_widening_products(c10::Device /*gpu*/, at::ScalarType /*dtype*/) { return false; }

}  // namespace muster::core::gpu
