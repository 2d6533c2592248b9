#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

// Loops over float32 memory, in the widest vectors that the processor has. They share one inlined
// exponential, which is where LibTorch's own spend most of their time.
namespace muster::core::loops {

/// GELU in its tanh form. The spans have one size.
void gelu(std::span<const float> input, std::span<float> output);
void gelu_backward(std::span<const float> gradient, std::span<const float> input,
                   std::span<float> output);

float sum(std::span<const float> values);
/// Of the products of two spans of one size.
float dot(std::span<const float> left, std::span<const float> right);
/// `value * factor + offset`, in place.
void scale_and_shift(std::span<float> values, float factor, float offset);

/// Stores `values * factor` in `sums`, or adds it.
void accumulate(std::span<float> sums, std::span<const float> values, float factor, bool adds);

/// An element's index is hashed by multiplying it with these in turn.
inline constexpr std::array<std::uint32_t, 2> kNoiseFactors = {0x9e3779b1U, 0x85ebca77U};
/// To bfloat16, up or down at random, so that the mean is the value. The elements count from
/// `first`, which with `seed` decides each draw.
void round_stochastically(std::span<const float> values, std::span<std::uint16_t> rounded,
                          std::uint32_t first, std::uint32_t seed);

/// A group of weights is `(level - 8) * scale + zero`, with levels from 0 to 15.
inline constexpr std::size_t kGroup = 32;
/// Fits that to each group of a row, whose values are multiplied by `factors` first. Each group
/// gets a scale and a zero, which bfloat16 holds exactly.
void quantize_to_4_bits(std::span<const float> row, std::span<const float> factors,
                        std::span<std::int32_t> levels, std::span<float> scales_and_zeros);

/// Rows that lie `stride` apart.
template <typename Float>
struct Rows {
  Float* start;
  std::ptrdiff_t stride;

  Float* operator[](std::ptrdiff_t row) const { return start + (row * stride); }
};
/// Copies `rows` by `columns` values, times `factor`. The second makes the rows columns.
void copy(Rows<const float> from, Rows<float> to, std::ptrdiff_t rows, std::ptrdiff_t columns,
          float factor);
void transpose(Rows<const float> from, Rows<float> to, std::ptrdiff_t rows, std::ptrdiff_t columns,
               float factor);

/// The softmax of some values is `exp(value - largest) / total`.
struct Normalizer {
  float largest;
  float total;
};
/// Replaces each value by `exp(value - largest)`.
Normalizer exponentiate(std::span<float> values);

/// The next two work on matrices of this many columns, which is a few vectors.
inline constexpr std::size_t kColumns = 32;
using Row = std::span<float, kColumns>;
using ConstRow = std::span<const float, kColumns>;

/// Replaces each column by its softmax, or by zeros if all of it is minus infinity.
void softmax_columns(std::span<float> matrix, Row log_sum_exp);
/// Replaces `scores` by their softmax, and the gradient of that by the gradient of the scores. Each
/// column's `delta` is the sum, over all of its rows, of the softmax times its gradient.
void softmax_columns_backward(std::span<float> scores, std::span<float> gradient,
                              ConstRow log_sum_exp, ConstRow delta);

}  // namespace muster::core::loops
