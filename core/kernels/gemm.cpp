#include "core/kernels/gemm.h"

#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/ops/addmm_cpu_dispatch.h>
#include <ATen/ops/baddbmm_cpu_dispatch.h>

namespace at::native {
/// LibTorch exports it, but ships no header for it. `result = beta * result + alpha * left @
/// right`.
[[gnu::weak]] void mkldnn_matmul(const Tensor& left, const Tensor& right, const Tensor& result,
                                 float beta, float alpha);
}  // namespace at::native

namespace muster::core {
namespace {

/// LibTorch refuses even float32 on a processor that lacks what bfloat16 needs. With an `alpha` of
/// zero it only checks.
bool has_onednn() {
  if (&at::native::mkldnn_matmul == nullptr) return false;
  const auto matrix = [] { return at::Tensor(at::detail::empty_cpu({2, 2}, at::kFloat)); };
  try {
    at::native::mkldnn_matmul(matrix(), matrix(), matrix(), 0, 0);
  } catch (const c10::Error&) {
    return false;
  }
  return true;
}

void blas_gemm(const at::Tensor& left, const at::Tensor& right, at::Tensor result, float beta,
               float alpha) {
  left.dim() == 2 ? at::cpu::addmm_(result, left, right, beta, alpha)
                  : at::cpu::baddbmm_(result, left, right, beta, alpha);
}

}  // namespace

bool is_available(Gemm routine) {
  if (routine == Gemm::kBlas || routine == Gemm::kBlasInPanels) return true;
  static const bool is_there = has_onednn();
  return is_there;
}

void gemm(Gemm routine, const at::Tensor& left, const at::Tensor& right, const at::Tensor& result,
          float beta, float alpha) {
  if (routine == Gemm::kOnednn) {
    at::native::mkldnn_matmul(left, right, result, beta, alpha);
  } else if (routine == Gemm::kOnednnInPanels) {
    const std::int64_t depth = kPanelDepth * at::get_num_threads();
    for (std::int64_t first = 0; first < left.size(-1); first += depth) {
      at::native::mkldnn_matmul(left.slice(-1, first, first + depth),
                                right.slice(-2, first, first + depth), result, first > 0 ? 1 : beta,
                                alpha);
    }
  } else if (routine == Gemm::kBlas) {
    blas_gemm(left, right, result, beta, alpha);
  } else {
    const std::int64_t panel = kPanelColumns * at::get_num_threads();
    for (std::int64_t first = 0; first < result.size(-1); first += panel) {
      blas_gemm(left, right.slice(-1, first, first + panel), result.slice(-1, first, first + panel),
                beta, alpha);
    }
  }
}

}  // namespace muster::core
