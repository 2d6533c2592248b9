#include "core/kernels/gemm_rule.h"

#include <algorithm>

namespace muster::core {

bool is_large(const GemmShape& shape) {
  constexpr std::int64_t kMinMultiplications = std::int64_t{1} << 24;
  // A product with a vector is bound by memory, and the BLAS has a routine for it.
  return std::min({shape.rows, shape.inner, shape.columns}) >= 2 &&
         shape.batch * shape.rows * shape.inner >= kMinMultiplications / shape.columns;
}

Gemm fastest_gemm(const GemmShape& shape, const Processor& processor, int threads) {
  // MKL is at its best on Intel's processors.
  if (!is_large(shape) || !processor.is_amd || !processor.has_avx2) return Gemm::kBlas;
  // On AMD's it leaves AVX-512 unused.
  if (processor.has_avx512) {
    // As for the gradient of a head's input: a result that stays in the cache, and long sums.
    constexpr std::int64_t kCachedResult = std::int64_t{1} << 18;
    const bool is_deep = shape.inner >= 32 * kPanelDepth * threads && shape.is_right_by_rows &&
                         shape.rows >= 128 && shape.rows * shape.columns <= kCachedResult * threads;
    return is_deep && shape.batch == 1 ? Gemm::kOnednnInPanels : Gemm::kOnednn;
  }
  // With AVX2 it is the faster again, but passes over a wide result more often than the cache
  // bears.
  const bool is_wide = shape.rows >= 128 && shape.columns >= 4 * kPanelColumns * threads;
  return is_wide && shape.batch == 1 ? Gemm::kBlasInPanels : Gemm::kBlas;
}

}  // namespace muster::core
