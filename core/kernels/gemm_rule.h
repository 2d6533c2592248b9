#pragma once

#include <cstdint>

#include "core/kernels/processor.h"

namespace muster::core {

/// The routines that multiply float32 matrices.
enum class Gemm : std::uint8_t {
  /// LibTorch's own choice.
  kBlas,
  /// The same, called for one panel of the result's columns after another.
  kBlasInPanels,
  /// The oneDNN that LibTorch contains, and on x86 offers only with AVX-512 or AVX-NE-CONVERT.
  kOnednn,
  /// The same, called for one panel of the inner dimension after another.
  kOnednnInPanels,
};

/// `batch` times [rows, inner] by [inner, columns].
struct GemmShape {
  std::int64_t rows;
  std::int64_t inner;
  std::int64_t columns;
  std::int64_t batch = 1;
  bool is_right_by_rows = true;
};

/// A panel has this many columns for each thread.
inline constexpr std::int64_t kPanelColumns = 768;
/// And one of the inner dimension is this deep for each.
inline constexpr std::int64_t kPanelDepth = 384;

/// Whether oneDNN's kernel for a new shape is worth compiling.
bool is_large(const GemmShape& shape);

/// Where the BLAS is MKL. `scripts/bench products` takes the measurements that this follows.
Gemm fastest_gemm(const GemmShape& shape, const Processor& processor, int threads);

}  // namespace muster::core
