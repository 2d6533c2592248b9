#include "core/kernels/gpu/kernels.h"

#include <ATen/ceil_div.h>
#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/ops/add_cuda_dispatch.h>
#include <ATen/ops/copy_compositeexplicitautograd_dispatch.h>
#include <ATen/ops/empty_cuda_dispatch.h>
#include <ATen/ops/native_layer_norm_backward_cuda_dispatch.h>
#include <ATen/ops/sum_cuda_dispatch.h>
#include <fmt/format.h>
#include <torch/library.h>

#include <algorithm>

#include "core/kernels/gpu/nvrtc.h"
#include "core/torch/quiet_override.h"

namespace muster::core::gpu {
namespace {

/// Below this, a kernel's time is that of its launch, and compiling one would not pay.
constexpr std::int64_t kMinElements = std::int64_t{1} << 18;
constexpr std::int64_t kPackBytes = 16;
constexpr std::int64_t kWarp = 32;

/// As kernels.cu calls it.
const char* type_of(const at::Tensor& tensor) { return c10::toString(tensor.scalar_type()); }

bool is_half(const at::Tensor& tensor) {
  return tensor.scalar_type() == at::kBFloat16 || tensor.scalar_type() == at::kHalf;
}

bool is_aligned(const at::Tensor& tensor) {
  return reinterpret_cast<std::uintptr_t>(tensor.const_data_ptr()) % kPackBytes == 0;
}

/// Whether its memory is just its values, in whole packs.
bool is_packed(const at::Tensor& tensor) {
  return tensor.is_cuda() && !tensor.is_neg() && !tensor._is_zerotensor() &&
         tensor.is_non_overlapping_and_dense() && tensor.nbytes() % kPackBytes == 0 &&
         is_aligned(tensor);
}

bool is_packed_in_rows(const at::Tensor& tensor) {
  return is_packed(tensor) && tensor.is_contiguous();
}

unsigned blocks_for(std::int64_t count, std::int64_t per_block) {
  return static_cast<unsigned>(at::ceil_div(count, per_block));
}

/// How many blocks of that size keep a GPU busy.
std::int64_t blocks_to_fill(c10::Device gpu, std::int64_t threads) {
  constexpr std::int64_t kThreadsOfEach = 1024;
  return at::cuda::getDeviceProperties(gpu.index())->multiProcessorCount *
         (kThreadsOfEach / threads);
}

bool can_widen(const at::Tensor& wide, const at::Tensor& half) {
  return wide.scalar_type() == at::kFloat && is_half(half) && half.numel() >= kMinElements &&
         wide.device() == half.device() && wide.sizes() == half.sizes() &&
         wide.strides() == half.strides() && is_packed(wide) && is_packed(half);
}

void widen_and_add(const float* wide, const at::Tensor& half, const at::Tensor& result) {
  constexpr std::int64_t kThreads = 256;
  constexpr std::int64_t kRounds = 2;
  launch(half.device(), fmt::format("widen_and_add<{}, {}>", type_of(half), kRounds),
         {blocks_for(half.numel(), 4 * kRounds * kThreads), kThreads}, wide, half.const_data_ptr(),
         result.mutable_data_ptr(), half.numel());
}

// LibTorch moves one element at a time where the types of an operator's tensors differ. Under
// autocast, they do at each residual connection and for each gradient of a cast.
at::Tensor add_kernel(const at::Tensor& left, const at::Tensor& right, const at::Scalar& alpha) {
  const at::Tensor& half = is_half(left) ? left : right;
  const at::Tensor& wide = is_half(left) ? right : left;
  if (!can_widen(wide, half) || !wide.is_contiguous() || !alpha.equal(1)) {
    return at::cuda::add(left, right, alpha);
  }
  at::Tensor result = at::cuda::empty(wide.sizes(), wide.options());
  widen_and_add(wide.const_data_ptr<float>(), half, result);
  return result;
}

at::Tensor& copy_kernel(at::Tensor& target, const at::Tensor& source, bool non_blocking) {
  if (!can_widen(target, source) || target.is_alias_of(source)) {
    return at::compositeexplicitautograd::copy_(target, source, non_blocking);
  }
  widen_and_add(nullptr, source, target);
  return target;
}

/// Each row of `result` gets the sum of some of the rows of `matrix`.
void sum_columns(const at::Tensor& matrix, std::int64_t columns, const at::Tensor& result,
                 unsigned across, unsigned down) {
  const Grid grid{{blocks_for(columns * matrix.element_size(), across * kPackBytes),
                   static_cast<unsigned>(result.numel() / columns)},
                  {across, down}};
  launch(matrix.device(),
         fmt::format("sum_columns<{}, {}, {}, {}>", type_of(matrix), type_of(result), across, down),
         grid, matrix.const_data_ptr(), matrix.numel() / columns, static_cast<int>(columns),
         result.mutable_data_ptr());
}

/// For the few hundred rows that the blocks of an earlier kernel have left.
void finish_sums(const at::Tensor& partial, const at::Tensor& result) {
  sum_columns(partial, result.numel(), result, /*across=*/4, /*down=*/64);
}

/// That of a bias's gradient: a sum over all dimensions but the last.
at::Tensor sum_kernel(const at::Tensor& input, at::OptionalIntArrayRef dims, bool keepdim,
                      std::optional<at::ScalarType> dtype) {
  constexpr std::int64_t kAcross = 16;
  constexpr std::int64_t kDown = 16;
  constexpr std::int64_t kMinRows = 256;
  const auto takes_leading = [&] {
    std::int64_t next = 0;
    return std::ranges::all_of(*dims, [&](std::int64_t dim) { return dim == next++; }) &&
           next > 0 && next == input.dim() - 1;
  };
  if (!is_half(input) || input.numel() < kMinElements || !dims || dtype || !takes_leading() ||
      !is_packed_in_rows(input) || input.size(-1) % (kPackBytes / 2) != 0 ||
      input.size(-1) < kAcross * kPackBytes / 2 || input.numel() < kMinRows * input.size(-1)) {
    return at::cuda::sum(input, dims, keepdim, dtype);
  }
  const std::int64_t columns = input.size(-1);
  const std::int64_t bands =
      std::min<std::int64_t>(blocks_for(blocks_to_fill(input.device(), kAcross * kDown),
                                        blocks_for(2 * columns, kAcross * kPackBytes)),
                             input.numel() / columns / kDown);
  const at::Tensor partial = at::cuda::empty({bands, columns}, input.options().dtype(at::kFloat));
  sum_columns(input, columns, partial, kAcross, kDown);
  std::vector<std::int64_t> shape(keepdim ? input.sizes().size() : 1, 1);
  shape.back() = columns;
  at::Tensor result = at::cuda::empty(shape, input.options());
  finish_sums(partial, result);
  return result;
}

// LibTorch reads the input and its gradient twice. Autocast keeps this operator in float32.
std::tuple<at::Tensor, at::Tensor, at::Tensor> layer_norm_backward_kernel(
    const at::Tensor& d_output, const at::Tensor& input, at::IntArrayRef shape,
    const at::Tensor& means, const at::Tensor& rstds, const std::optional<at::Tensor>& weight,
    const std::optional<at::Tensor>& bias, std::array<bool, 3> wanted) {
  constexpr std::int64_t kMaxColumns = 4096;
  constexpr std::int64_t kRows = 4;
  const auto fits = [&](const at::Tensor& tensor, std::int64_t count) {
    return tensor.defined() && tensor.scalar_type() == at::kFloat && tensor.numel() == count &&
           tensor.device() == input.device() && is_packed_in_rows(tensor);
  };
  const std::int64_t columns = shape.size() == 1 ? shape.front() : 0;
  if (input.numel() < kMinElements || columns < 4 * kWarp || columns > kMaxColumns || !wanted[1] ||
      !weight || !fits(*weight, columns) || !fits(input, input.numel()) ||
      !fits(d_output, input.numel()) || !fits(means, input.numel() / columns) ||
      !fits(rstds, means.numel())) {
    return at::cuda::native_layer_norm_backward(d_output, input, shape, means, rstds, weight, bias,
                                                wanted);
  }
  const std::int64_t rows = means.numel();
  const std::int64_t threads = at::round_up(columns / 4, kWarp);
  const std::int64_t blocks =
      std::min(blocks_to_fill(input.device(), threads), at::ceil_div(rows, kRows));
  const at::Tensor d_input = at::cuda::empty(input.sizes(), input.options());
  const at::Tensor partial = at::cuda::empty({blocks, 2, columns}, input.options());
  launch(input.device(), fmt::format("layer_norm_backward<{}>", kRows),
         {static_cast<unsigned>(blocks), static_cast<unsigned>(threads)}, d_output.const_data_ptr(),
         input.const_data_ptr(), means.const_data_ptr(), rstds.const_data_ptr(),
         weight->const_data_ptr(), rows, static_cast<int>(columns), d_input.mutable_data_ptr(),
         partial.mutable_data_ptr());
  const at::Tensor both = at::cuda::empty({2, columns}, input.options());
  finish_sums(partial, both);
  return {wanted[0] ? d_input : at::Tensor(), both[0], wanted[2] ? both[1] : at::Tensor()};
}

}  // namespace

void replace_kernels(bool replaces) {
  // Never destroyed: operators may still run while the process exits.
  static auto& cuda = *new std::optional<torch::Library>;
  cuda.reset();
  if (!replaces) return;
  const QuietOverride quiet;
  cuda.emplace(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  cuda->impl("add.Tensor", TORCH_FN(add_kernel));
  cuda->impl("copy_", TORCH_FN(copy_kernel));
  cuda->impl("sum.dim_IntList", TORCH_FN(sum_kernel));
  cuda->impl("native_layer_norm_backward", TORCH_FN(layer_norm_backward_kernel));
}

at::Tensor score_rows(const at::Tensor& logits, const at::Tensor& labels, const at::Tensor& factors,
                      float smoothing) {
  constexpr std::int64_t kMaxThreads = 1024;
  at::Tensor losses = at::empty({logits.size(0)}, logits.options().dtype(at::kFloat));
  if (losses.numel() == 0) return losses;
  const std::int64_t pack = kPackBytes / logits.element_size();
  const std::int64_t width = is_aligned(logits) && logits.stride(0) % pack == 0 ? pack : 1;
  const std::int64_t threads =
      std::min(at::round_up(at::ceil_div(logits.size(1), 2 * pack), kWarp), kMaxThreads);
  const at::Tensor dense_labels = labels.contiguous();
  const at::Tensor dense_factors = factors.defined() ? factors.contiguous() : factors;
  launch(logits.device(), fmt::format("score_rows<{}, {}>", type_of(logits), width),
         {static_cast<unsigned>(logits.size(0)), static_cast<unsigned>(threads)},
         logits.mutable_data_ptr(), logits.stride(0), static_cast<int>(logits.size(1)),
         dense_labels.const_data_ptr<std::int64_t>(),
         factors.defined() ? dense_factors.const_data_ptr<float>() : nullptr, smoothing,
         losses.mutable_data_ptr<float>());
  return losses;
}

bool has_widening_products(c10::Device gpu, at::ScalarType dtype) {
  constexpr int kAmpere = 8;
  return dtype == at::kHalf || at::cuda::getDeviceProperties(gpu.index())->major >= kAmpere;
}

}  // namespace muster::core::gpu
