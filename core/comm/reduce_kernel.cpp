#include "core/comm/reduce_kernel.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <type_traits>

#include "base/fail.h"
#include "core/text.h"

namespace muster::core {
namespace {

/// So small that the processor reads ahead in all sources at once, and not in one after another.
constexpr std::size_t kBlock = 128;

template <typename T>
T add(T a, T b) {
  if constexpr (std::is_same_v<T, bool>) {
    return a || b;
  } else if constexpr (std::is_integral_v<T>) {
    // Wraps round, as LibTorch's integers do.
    using Unsigned = std::make_unsigned_t<T>;
    return static_cast<T>(static_cast<Unsigned>(a) + static_cast<Unsigned>(b));
  } else {
    return a + b;
  }
}

template <typename T>
bool is_nan(T value) {
  if constexpr (std::is_floating_point_v<T>) return std::isnan(value);
  return false;
}

struct Job {
  std::span<std::byte* const> destinations;
  std::span<std::byte* const> sources;
  std::size_t bytes;
  Reduction reduction;
  bool accumulate;
  /// What a mean divides by.
  std::size_t ranks;
  // Which side is of the type that the values are combined in.
  bool has_wide_sources = false;
  bool has_wide_destinations = false;
};

/// `size` is a constant for whole blocks, which turns their copies into a few instructions.
template <typename Stored, typename Out, typename Wide>
void reduce_block(const Job& job, std::size_t start, auto size, auto combine) {
  std::array<Wide, kBlock> block;
  const auto at = [&](std::byte* buffer) { return reinterpret_cast<Stored*>(buffer) + start; };
  const Stored* first = at(job.sources.front());
  if (job.sources.size() == 1) {
    std::copy_n(first, +size, block.begin());
  } else {
    const Stored* second = at(job.sources[1]);
    for (std::size_t i = 0; i < size; ++i) {
      block[i] = combine(static_cast<Wide>(first[i]), static_cast<Wide>(second[i]));
    }
  }
  for (std::size_t source = 2; source < job.sources.size(); ++source) {
    const Stored* in = at(job.sources[source]);
    for (std::size_t i = 0; i < size; ++i) block[i] = combine(block[i], static_cast<Wide>(in[i]));
  }
  if constexpr (std::is_floating_point_v<Wide>) {
    if (job.reduction == Reduction::kMean) {
      const auto ranks = static_cast<Wide>(job.ranks);
      for (std::size_t i = 0; i < size; ++i) block[i] /= ranks;
    }
  }
  for (std::byte* destination : job.destinations) {
    Out* out = reinterpret_cast<Out*>(destination) + start;
    if (job.accumulate) {
      for (std::size_t i = 0; i < size; ++i) out[i] = add(static_cast<Wide>(out[i]), block[i]);
    } else {
      std::copy_n(block.begin(), +size, out);
    }
  }
}

template <typename Stored, typename Out, typename Wide>
void reduce_blocks(const Job& job, auto combine) {
  const std::size_t count = job.bytes / sizeof(Stored);
  std::size_t start = 0;
  for (; start + kBlock <= count; start += kBlock) {
    reduce_block<Stored, Out, Wide>(job, start, std::integral_constant<std::size_t, kBlock>(),
                                    combine);
  }
  reduce_block<Stored, Out, Wide>(job, start, count % kBlock, combine);
}

template <typename Stored, typename Wide>
void reduce_with(const Job& job, auto combine) {
  if constexpr (!std::is_same_v<Stored, Wide>) {
    if (job.has_wide_sources) return reduce_blocks<Wide, Stored, Wide>(job, combine);
    if (job.has_wide_destinations) return reduce_blocks<Stored, Wide, Wide>(job, combine);
  }
  reduce_blocks<Stored, Stored, Wide>(job, combine);
}

template <typename Stored, typename Wide = Stored>
void reduce_as(const Job& job) {
  // As in LibTorch, a NaN wins every comparison.
  if (job.reduction == Reduction::kMin) {
    reduce_with<Stored, Wide>(job, [](Wide a, Wide b) { return b < a || is_nan(b) ? b : a; });
  } else if (job.reduction == Reduction::kMax) {
    reduce_with<Stored, Wide>(job, [](Wide a, Wide b) { return b > a || is_nan(b) ? b : a; });
  } else {
    reduce_with<Stored, Wide>(job, [](Wide a, Wide b) { return add(a, b); });
  }
}

using Kernel = void (*)(const Job&);

#ifdef __x86_64__
/// It gives the same bits.
[[gnu::target("avx2"), gnu::flatten]] void reduce_floats_by_avx2(const Job& job) {
  reduce_as<float>(job);
}

Kernel float_kernel() {
  return __builtin_cpu_supports("avx2") ? reduce_floats_by_avx2 : reduce_as<float>;
}
#else
Kernel float_kernel() { return reduce_as<float>; }
#endif

Kernel kernel_for(c10::ScalarType dtype) {
  using enum c10::ScalarType;
  // clang-format off
  switch (dtype) {
    case Bool: return reduce_as<bool>;
    case Char: return reduce_as<std::int8_t>;
    case Short: return reduce_as<std::int16_t>;
    case Int: return reduce_as<std::int32_t>;
    case Long: return reduce_as<std::int64_t>;
    case Byte: return reduce_as<std::uint8_t>;
    case UInt16: return reduce_as<std::uint16_t>;
    case UInt32: return reduce_as<std::uint32_t>;
    case UInt64: return reduce_as<std::uint64_t>;
    case Float: return float_kernel();
    case Double: return reduce_as<double>;
    case Half: return reduce_as<c10::Half, float>;
    case BFloat16: return reduce_as<c10::BFloat16, float>;
    case Float8_e5m2: return reduce_as<c10::Float8_e5m2, float>;
    case Float8_e4m3fn: return reduce_as<c10::Float8_e4m3fn, float>;
    case Float8_e5m2fnuz: return reduce_as<c10::Float8_e5m2fnuz, float>;
    case Float8_e4m3fnuz: return reduce_as<c10::Float8_e4m3fnuz, float>;
    case Float8_e8m0fnu: return reduce_as<c10::Float8_e8m0fnu, float>;
    default: fail("tensors of {} cannot be reduced; convert them first", dtype_text(dtype));
  }
  // clang-format on
}

}  // namespace

void reduce_buffers(std::span<std::byte* const> destinations, std::span<std::byte* const> sources,
                    std::size_t bytes, c10::ScalarType dtype, Reduction reduction,
                    bool accumulate) {
  // Real and imaginary parts add up separately.
  kernel_for(c10::toRealValueType(dtype))(
      {destinations, sources, bytes, reduction, accumulate, sources.size()});
}

SplitReduction::SplitReduction(c10::ScalarType dtype, Reduction reduction, std::size_t ranks,
                               bool may_round)
    : dtype_(c10::toRealValueType(dtype)),
      reduction_(reduction),
      ranks_(ranks),
      may_round_(may_round),
      widens_(c10::isReducedFloatingType(dtype_) && !may_round) {}

std::size_t SplitReduction::partial_bytes(std::size_t bytes) const {
  return widens_ ? bytes / c10::elementSize(dtype_) * sizeof(float) : bytes;
}

// A mean that is rounded divides first, since the sum may not fit in fp16.
void SplitReduction::start(std::byte* partial, std::span<std::byte* const> sources,
                           std::size_t bytes) const {
  kernel_for(dtype_)({.destinations = {&partial, 1},
                      .sources = sources,
                      .bytes = bytes,
                      .reduction = reduction_,
                      .accumulate = false,
                      .ranks = may_round_ ? ranks_ : 1,
                      .has_wide_destinations = widens_});
}

void SplitReduction::finish(std::byte* destination, std::span<std::byte* const> partials,
                            std::size_t bytes, bool accumulate) const {
  kernel_for(dtype_)({.destinations = {&destination, 1},
                      .sources = partials,
                      .bytes = partial_bytes(bytes),
                      .reduction = reduction_,
                      .accumulate = accumulate,
                      .ranks = may_round_ ? 1 : ranks_,
                      .has_wide_sources = widens_});
}

}  // namespace muster::core
