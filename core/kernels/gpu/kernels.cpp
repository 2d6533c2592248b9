#include "core/kernels/gpu/kernels.h"

#include <ATen/ceil_div.h>
#include <ATen/ops/empty.h>
#include <fmt/format.h>

#include <algorithm>

#include "core/half_types.h"
#include "core/kernels/gpu/launch.h"

namespace muster::core::gpu {
namespace {

/// Below this, a kernel's time is that of its launch, and compiling one would not pay.
constexpr std::int64_t kMinElements = std::int64_t{1} << 18;
constexpr std::int64_t kPackBytes = 16;
constexpr std::int64_t kWarp = 32;
constexpr std::int64_t kMaxThreads = 1024;

/// As kernels.cu calls it.
const char* type_of(const at::Tensor& tensor) { return c10::toString(tensor.scalar_type()); }

bool is_aligned(const at::Tensor& tensor) {
  return reinterpret_cast<std::uintptr_t>(tensor.const_data_ptr()) % kPackBytes == 0;
}

/// Whether its memory is just its values, in whole packs.
bool is_packed(const at::Tensor& tensor) {
  return !tensor.is_neg() && !tensor._is_zerotensor() && tensor.is_non_overlapping_and_dense() &&
         tensor.nbytes() % kPackBytes == 0 && is_aligned(tensor);
}

/// How many blocks of that size keep a GPU busy.
std::int64_t blocks_to_fill(c10::Device gpu, std::int64_t threads) {
  return multiprocessors_of(gpu) * (kMaxThreads / threads);
}

bool can_widen(const at::Tensor& wide, const at::Tensor& half) {
  return wide.scalar_type() == at::kFloat && is_half_type(half.scalar_type()) &&
         half.numel() >= kMinElements && wide.device() == half.device() &&
         wide.sizes() == half.sizes() && wide.strides() == half.strides() && is_packed(wide) &&
         is_packed(half);
}

at::Tensor widen_and_add(const float* wide, const at::Tensor& half, const at::Tensor& result) {
  constexpr std::int64_t kThreads = 256;
  constexpr std::int64_t kRounds = 2;
  launch(half.device(), fmt::format("widen_and_add<{}, {}>", type_of(half), kRounds),
         {{at::ceil_div(half.numel(), 4 * kRounds * kThreads), 1}, {kThreads, 1}}, wide,
         half.const_data_ptr(), result.mutable_data_ptr(), half.numel());
  return result;
}

/// Each row of `result` gets the sum of some of the rows of `matrix`. A block is that many threads
/// across and down.
at::Tensor sum_columns(const at::Tensor& matrix, std::int64_t columns, const at::Tensor& result,
                       std::int64_t across, std::int64_t down) {
  const Grid grid{{at::ceil_div(columns * matrix.element_size(), across * kPackBytes),
                   result.numel() / columns},
                  {across, down}};
  launch(matrix.device(),
         fmt::format("sum_columns<{}, {}, {}, {}>", type_of(matrix), type_of(result), across, down),
         grid, matrix.const_data_ptr(), matrix.numel() / columns, static_cast<int>(columns),
         result.mutable_data_ptr());
  return result;
}

/// For the few hundred rows that the blocks of an earlier kernel have left.
at::Tensor finish_sums(const at::Tensor& partial, const at::Tensor& result) {
  return sum_columns(partial, result.numel(), result, /*across=*/4, /*down=*/64);
}

}  // namespace

at::Tensor try_add(const at::Tensor& left, const at::Tensor& right, const at::Scalar& alpha) {
  const at::Tensor& half = is_half_type(left.scalar_type()) ? left : right;
  const at::Tensor& wide = is_half_type(left.scalar_type()) ? right : left;
  if (!can_widen(wide, half) || !wide.is_contiguous() || !alpha.equal(1)) return {};
  return widen_and_add(wide.const_data_ptr<float>(), half, at::empty(wide.sizes(), wide.options()));
}

at::Tensor try_copy(const at::Tensor& target, const at::Tensor& source) {
  if (!can_widen(target, source) || target.is_alias_of(source)) return {};
  return widen_and_add(nullptr, source, target);
}

at::Tensor try_sum(const at::Tensor& input, at::IntArrayRef dims, bool keepdim) {
  constexpr std::int64_t kSide = 16;
  constexpr std::int64_t kPack = kPackBytes / 2;
  constexpr std::int64_t kMinRows = 256;
  std::int64_t next = 0;
  if (!is_half_type(input.scalar_type()) || input.numel() < kMinElements ||
      std::ssize(dims) != input.dim() - 1 ||
      !std::ranges::all_of(dims, [&](std::int64_t dim) { return dim == next++; })) {
    return {};
  }
  const std::int64_t columns = input.size(-1);
  const std::int64_t rows = input.numel() / columns;
  if (!is_packed(input) || !input.is_contiguous() || columns % kPack != 0 ||
      columns < kSide * kPack || rows < kMinRows) {
    return {};
  }
  const std::int64_t bands = std::min(at::ceil_div(blocks_to_fill(input.device(), kSide * kSide),
                                                   at::ceil_div(columns, kSide * kPack)),
                                      rows / kSide);
  const at::Tensor partial = at::empty({bands, columns}, input.options().dtype(at::kFloat));
  std::vector<std::int64_t> shape(keepdim ? input.sizes().size() : 1, 1);
  shape.back() = columns;
  return finish_sums(sum_columns(input, columns, partial, kSide, kSide),
                     at::empty(shape, input.options()));
}

std::array<at::Tensor, 3> try_layer_norm_backward(const at::Tensor& d_output,
                                                  const at::Tensor& input, const at::Tensor& means,
                                                  const at::Tensor& rstds,
                                                  const at::Tensor& weight) {
  constexpr std::int64_t kRows = 3;
  const std::int64_t rows = means.numel();
  const std::int64_t columns = weight.numel();
  const auto fits = [&](const at::Tensor& tensor, std::int64_t count) {
    return tensor.scalar_type() == at::kFloat && tensor.numel() == count &&
           tensor.device() == input.device() && tensor.is_contiguous();
  };
  const std::int64_t threads = at::round_up(columns / 4, kWarp);
  if (input.numel() < kMinElements || columns < 4 * kWarp || threads > kMaxThreads ||
      weight.dim() != 1 || !fits(weight, columns) || !fits(means, rows) || !fits(rstds, rows) ||
      !fits(input, rows * columns) || !fits(d_output, rows * columns) || !is_packed(weight) ||
      !is_packed(input) || !is_packed(d_output)) {
    return {};
  }
  const std::int64_t blocks =
      std::min(blocks_to_fill(input.device(), threads), at::ceil_div(rows, kRows));
  const at::Tensor d_input = at::empty(input.sizes(), input.options());
  const at::Tensor partial = at::empty({blocks, 2, columns}, input.options());
  launch(input.device(), fmt::format("layer_norm_backward<{}>", kRows), {{blocks, 1}, {threads, 1}},
         d_output.const_data_ptr(), input.const_data_ptr(), means.const_data_ptr(),
         rstds.const_data_ptr(), weight.const_data_ptr(), rows, static_cast<int>(columns),
         d_input.mutable_data_ptr(), partial.mutable_data_ptr());
  const at::Tensor both = finish_sums(partial, at::empty({2, columns}, input.options()));
  return {d_input, both[0], both[1]};
}

at::Tensor score_rows(const at::Tensor& logits, const at::Tensor& labels, const at::Tensor& factors,
                      float smoothing) {
  at::Tensor losses = at::empty({logits.size(0)}, logits.options().dtype(at::kFloat));
  if (losses.numel() == 0) return losses;
  const std::int64_t pack = kPackBytes / logits.element_size();
  const std::int64_t width = is_aligned(logits) && logits.stride(0) % pack == 0 ? pack : 1;
  const std::int64_t threads =
      std::min(at::round_up(at::ceil_div(logits.size(1), 2 * pack), kWarp), kMaxThreads);
  const at::Tensor dense_labels = labels.contiguous();
  const at::Tensor dense_factors = factors.defined() ? factors.contiguous() : factors;
  launch(logits.device(), fmt::format("score_rows<{}, {}>", type_of(logits), width),
         {{logits.size(0), 1}, {threads, 1}}, logits.mutable_data_ptr(), logits.stride(0),
         static_cast<int>(logits.size(1)), dense_labels.const_data_ptr<std::int64_t>(),
         factors.defined() ? dense_factors.const_data_ptr<float>() : nullptr, smoothing,
         losses.mutable_data_ptr<float>());
  return losses;
}

}  // namespace muster::core::gpu
