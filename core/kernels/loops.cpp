#include "core/kernels/loops.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <numbers>

#include "core/kernels/processor.h"

namespace muster::core::loops {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

#ifdef __x86_64__
template <typename Loop>
[[gnu::target("avx2,fma"), gnu::flatten]] auto with_avx2(Loop loop) {
  return loop();
}

template <typename Loop>
[[gnu::target("avx512f,avx512bw,avx512dq,avx512vl,fma"), gnu::flatten]] auto with_avx512(
    Loop loop) {
  return loop();
}
#endif

template <typename Loop>
auto vectorized(Loop loop) {
#ifdef __x86_64__
  if (this_processor().has_avx512) return with_avx512(loop);
  if (this_processor().has_avx2) return with_avx2(loop);
#endif
  return loop();
}

/// For `x` up to 88, to a unit or two in the last place. What would be subnormal is 0.
inline float exponential(float x) {
  // Adding this rounds to a whole number, and leaves that in the low bits with the exponent's bias.
  constexpr float kRounder = 0x1.8p23F + 127;
  // ln 2 in two parts, of which the first is short enough for its multiples to be exact.
  constexpr float kLn2High = 0x1.62e4p-1F;  // NOLINT(modernize-use-std-numbers)
  constexpr auto kLn2Low = static_cast<float>(std::numbers::ln2 - kLn2High);
  const float rounded = (x * std::numbers::log2e_v<float>)+kRounder;
  const float whole = rounded - kRounder;
  const float rest = x - (whole * kLn2High) - (whole * kLn2Low);
  // Taylor's series, which is within 6e-9 for a rest of up to half of ln 2.
  float series = 1.0F / 5040;
  for (const float term : {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) {
    series = (series * rest) + term;
  }
  const auto power_of_two = std::bit_cast<float>(std::bit_cast<std::uint32_t>(rounded) << 23U);
  return x < -87.0F ? 0.0F : series * power_of_two;
}

/// The tanh form of GELU is `x * sigmoid(x * (kLinear + kCubic * x * x))`.
constexpr auto kLinear = static_cast<float>(2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi);
constexpr auto kCubic = static_cast<float>(0.044715 * kLinear);

struct Gate {
  float value;
  /// The sigmoid's derivative.
  float slope;
};

inline Gate gelu_gate(float x) {
  const float small = exponential(-std::abs(x * (kLinear + (kCubic * x * x))));
  const float upper = 1 / (1 + small);
  const float lower = small * upper;
  return {x < 0 ? lower : upper, lower * upper};
}

/// Adds `term(i)` for each index. A float32 sum over a large vocabulary would lose digits, so only
/// short runs are added in float32.
template <typename Term>
float add_up(std::size_t count, Term term) {
  constexpr std::size_t kRun = 512;
  double total = 0;
  for (std::size_t begin = 0; begin < count; begin += kRun) {
    const std::size_t end = std::min(begin + kRun, count);
    float run = 0;
#pragma omp simd reduction(+ : run)
    for (std::size_t i = begin; i < end; ++i) run += term(i);
    total += run;
  }
  return static_cast<float>(total);
}

/// It passes over NaNs, which come through in the exponentials.
inline float larger(float largest, float value) { return value > largest ? value : largest; }

/// Of a matrix of `kColumns` columns.
inline std::array<float, kColumns> column_maxima(std::span<const float> matrix) {
  std::array<float, kColumns> largest;
  largest.fill(-kInfinity);
  for (std::size_t row = 0; row < matrix.size(); row += kColumns) {
#pragma omp simd
    for (std::size_t i = 0; i < kColumns; ++i) largest[i] = larger(largest[i], matrix[row + i]);
  }
  return largest;
}

template <std::size_t Count>
using Vector [[gnu::vector_size(Count * sizeof(float))]] = float;

/// The side of the squares that are transposed in registers, which compilers do not do by
/// themselves.
constexpr std::ptrdiff_t kSquare = 8;

inline void transpose_square(Rows<const float> from, Rows<float> to, float factor) {
  struct Line {
    Vector<kSquare> values;
  };
  std::array<Line, kSquare> lines;
#pragma GCC unroll 8
  for (std::ptrdiff_t i = 0; i < kSquare; ++i) std::memcpy(&lines[i], from[i], sizeof(Line));
  // Interleaving the first half with the second, three times, is the transposition.
#pragma GCC unroll 3
  for (int pass = 0; pass < 3; ++pass) {
    const std::array<Line, kSquare> before = lines;
#pragma GCC unroll 4
    for (std::ptrdiff_t i = 0; i < kSquare / 2; ++i) {
      const Vector<kSquare> upper = before[i].values;
      const Vector<kSquare> lower = before[i + (kSquare / 2)].values;
      lines[2 * i].values = __builtin_shufflevector(upper, lower, 0, 8, 1, 9, 2, 10, 3, 11);
      lines[(2 * i) + 1].values = __builtin_shufflevector(upper, lower, 4, 12, 5, 13, 6, 14, 7, 15);
    }
  }
#pragma GCC unroll 8
  for (std::ptrdiff_t i = 0; i < kSquare; ++i) {
    lines[i].values *= factor;
    std::memcpy(to[i], &lines[i], sizeof(Line));
  }
}

inline float nearest_bf16(float value) {
  return std::bit_cast<float>((std::bit_cast<std::uint32_t>(value) + 0x8000U) & 0xffff0000U);
}

/// Sixteen evenly spaced values.
struct Grid {
  float scale;
  float zero;

  /// From -8 to 7.
  float level_of(float value) const {
    constexpr float kRounder = 0x1.8p23F;
    const float steps = scale > std::numeric_limits<float>::min() ? (value - zero) / scale : 0;
    return (std::clamp(steps, -8.0F, 7.0F) + kRounder) - kRounder;
  }
};

/// It starts from the extremes, and then takes turns at rounding and at a least-squares fit.
inline Grid fit_grid(const std::array<float, kGroup>& values) {
  constexpr int kRefinements = 3;
  float lowest = kInfinity;
  float highest = -kInfinity;
  float total = 0;
  for (const float value : values) {
    lowest = std::min(lowest, value);
    highest = std::max(highest, value);
    total += value;
  }
  const float mean = total / kGroup;
  Grid grid{(highest - lowest) / 15, lowest + ((highest - lowest) * 8 / 15)};
  for (int round = 0; round < kRefinements; ++round) {
    float levels = 0;
    float squares = 0;
    float products = 0;
#pragma omp simd reduction(+ : levels, squares, products)
    for (std::size_t i = 0; i < kGroup; ++i) {
      const float level = grid.level_of(values[i]);
      levels += level;
      squares += level * level;
      products += level * (values[i] - mean);
    }
    const float spread = squares - (levels * levels / kGroup);
    if (spread <= 0) break;
    grid.scale = products / spread;
    grid.zero = mean - (grid.scale * levels / kGroup);
  }
  return grid;
}

}  // namespace

void gelu(std::span<const float> input, std::span<float> output) {
  vectorized([=] {
#pragma omp simd
    for (std::size_t i = 0; i < input.size(); ++i) output[i] = input[i] * gelu_gate(input[i]).value;
  });
}

void gelu_backward(std::span<const float> gradient, std::span<const float> input,
                   std::span<float> output) {
  vectorized([=] {
    for (std::size_t i = 0; i < input.size(); ++i) {
      const float x = input[i];
      const Gate gate = gelu_gate(x);
      output[i] = gradient[i] * (gate.value + (x * gate.slope * (kLinear + (3 * kCubic * x * x))));
    }
  });
}

float sum(std::span<const float> values) {
  return vectorized([=] { return add_up(values.size(), [=](auto i) { return values[i]; }); });
}

float dot(std::span<const float> left, std::span<const float> right) {
  return vectorized(
      [=] { return add_up(left.size(), [=](auto i) { return left[i] * right[i]; }); });
}

void scale_and_shift(std::span<float> values, float factor, float offset) {
  vectorized([=] {
    for (float& value : values) value = (value * factor) + offset;
  });
}

void copy(Rows<const float> from, Rows<float> to, std::ptrdiff_t rows, std::ptrdiff_t columns,
          float factor) {
  vectorized([=] {
    for (std::ptrdiff_t row = 0; row < rows; ++row) {
#pragma omp simd
      for (std::ptrdiff_t i = 0; i < columns; ++i) to[row][i] = from[row][i] * factor;
    }
  });
}

void transpose(Rows<const float> from, Rows<float> to, std::ptrdiff_t rows, std::ptrdiff_t columns,
               float factor) {
  const std::ptrdiff_t even_rows = rows / kSquare * kSquare;
  const std::ptrdiff_t even_columns = columns / kSquare * kSquare;
  vectorized([=] {
    for (std::ptrdiff_t row = 0; row < even_rows; row += kSquare) {
      for (std::ptrdiff_t i = 0; i < even_columns; i += kSquare) {
        transpose_square({from[row] + i, from.stride}, {to[i] + row, to.stride}, factor);
      }
    }
  });
  for (std::ptrdiff_t row = 0; row < rows; ++row) {
    for (std::ptrdiff_t i = row < even_rows ? even_columns : 0; i < columns; ++i) {
      to[i][row] = from[row][i] * factor;
    }
  }
}

Normalizer exponentiate(std::span<float> values) {
  return vectorized([=] {
    const std::size_t whole_rows = values.size() / kColumns * kColumns;
    float largest = std::ranges::max(column_maxima(values.first(whole_rows)));
    for (const float value : values.subspan(whole_rows)) largest = larger(largest, value);
    const auto replace = [=](auto i) { return values[i] = exponential(values[i] - largest); };
    return Normalizer{largest, add_up(values.size(), replace)};
  });
}

void softmax_columns(std::span<float> matrix, Row log_sum_exp) {
  vectorized([=] {
    std::array<float, kColumns> largest = column_maxima(matrix);
    std::ranges::replace(largest, -kInfinity, 0.0F);
    std::array<float, kColumns> total{};
    for (std::size_t row = 0; row < matrix.size(); row += kColumns) {
#pragma omp simd
      for (std::size_t i = 0; i < kColumns; ++i) {
        total[i] += matrix[row + i] = exponential(matrix[row + i] - largest[i]);
      }
    }
    std::ranges::replace(total, 0.0F, 1.0F);
    // With an array, Clang vectorizes down the columns, in gathers and scatters.
    Vector<kColumns> inverse;
    for (std::size_t i = 0; i < kColumns; ++i) {
      log_sum_exp[i] = largest[i] + std::log(total[i]);
      inverse[i] = 1 / total[i];
    }
    for (std::size_t row = 0; row < matrix.size(); row += kColumns) {
      Vector<kColumns> values;
      std::memcpy(&values, &matrix[row], sizeof(values));
      values *= inverse;
      std::memcpy(&matrix[row], &values, sizeof(values));
    }
  });
}

void softmax_columns_backward(std::span<float> scores, std::span<float> gradient,
                              ConstRow log_sum_exp, ConstRow delta) {
  vectorized([=] {
    for (std::size_t row = 0; row < scores.size(); row += kColumns) {
#pragma omp simd
      for (std::size_t i = 0; i < kColumns; ++i) {
        const float share = exponential(scores[row + i] - log_sum_exp[i]);
        scores[row + i] = share;
        gradient[row + i] = share * (gradient[row + i] - delta[i]);
      }
    }
  });
}

void accumulate(std::span<float> sums, std::span<const float> values, float factor, bool adds) {
  vectorized([=] {
    if (adds) {
#pragma omp simd
      for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += values[i] * factor;
    } else {
#pragma omp simd
      for (std::size_t i = 0; i < sums.size(); ++i) sums[i] = values[i] * factor;
    }
  });
}

void quantize_to_4_bits(std::span<const float> row, std::span<const float> factors,
                        std::span<std::int32_t> levels, std::span<float> scales_and_zeros) {
  vectorized([=] {
    for (std::size_t first = 0; first < row.size(); first += kGroup) {
      std::array<float, kGroup> values;
      for (std::size_t i = 0; i < kGroup; ++i) values[i] = row[first + i] * factors[first + i];
      const Grid grid = fit_grid(values);
      const Grid stored{nearest_bf16(grid.scale), nearest_bf16(grid.zero)};
#pragma omp simd
      for (std::size_t i = 0; i < kGroup; ++i) {
        levels[first + i] = static_cast<std::int32_t>(stored.level_of(values[i])) + 8;
      }
      scales_and_zeros[2 * first / kGroup] = stored.scale;
      scales_and_zeros[(2 * first / kGroup) + 1] = stored.zero;
    }
  });
}

void round_stochastically(std::span<const float> values, std::span<std::uint16_t> rounded,
                          std::uint32_t first, std::uint32_t seed) {
  vectorized([=] {
#pragma omp simd
    for (std::size_t i = 0; i < values.size(); ++i) {
      std::uint32_t hash = ((first + static_cast<std::uint32_t>(i)) * kNoiseFactors[0]) + seed;
      hash = (hash ^ (hash >> 16)) * kNoiseFactors[1];
      // Noise could carry a NaN's bits over into its sign.
      const float value =
          std::isnan(values[i]) ? std::numeric_limits<float>::quiet_NaN() : values[i];
      rounded[i] =
          static_cast<std::uint16_t>((std::bit_cast<std::uint32_t>(value) + (hash >> 16)) >> 16);
    }
  });
}

}  // namespace muster::core::loops
