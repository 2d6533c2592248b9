#include "core/torch/cpu_matmul.h"

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/Parallel.h>
#include <ATen/ops/addmm_cpu_dispatch.h>
#include <ATen/ops/bmm_cpu_dispatch.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mm_cpu_dispatch.h>
#include <ATen/ops/ones.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <algorithm>
#include <atomic>
#include <chrono>

#include "settings/fail.h"

namespace at::native {
/// LibTorch exports it, but ships no header for it. `result = beta * result + alpha * left @
/// right`.
[[gnu::weak]] void mkldnn_matmul(const Tensor& left, const Tensor& right, const Tensor& result,
                                 float beta, float alpha);
}  // namespace at::native

namespace muster::core {
namespace {

/// oneDNN compiles a kernel for each new shape, which smaller products would not repay.
constexpr std::int64_t kFewestMultiplications = std::int64_t{1} << 24;
/// A product with a vector is bound by memory, and the BLAS has a routine for it.
constexpr std::int64_t kThinnestMatrix = 2;

std::atomic<bool> onednn_is_forced = false;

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

/// Far from what processors show, so that noise does not make one run round differently from the
/// next. On AMD's, oneDNN gains from 1.1 to 2 times in this trial, and more in larger products.
double least_gain() {
#ifdef __x86_64__
  if (__builtin_cpu_is("amd")) return 0.9;
#endif
  return 1.3;
}

/// The shortest of many short runs, taken in turns, shows little of what else the machine does.
/// That holds for one thread only: several would measure how long they wait for each other.
bool measure_onednn_faster() {
  using Clock = std::chrono::steady_clock;
  constexpr int kRuns = 12;
  const int threads = at::in_parallel_region() ? 1 : at::get_num_threads();
  if (threads > 1) at::set_num_threads(1);
  const auto restore = c10::make_scope_exit([&] {
    if (threads > 1) at::set_num_threads(threads);
  });
  const at::Tensor left = at::ones({128, 512}, at::kFloat);
  const at::Tensor right = at::ones({512, 512}, at::kFloat);
  at::Tensor result = at::empty({128, 512}, at::kFloat);
  Clock::duration blas = Clock::duration::max();
  Clock::duration onednn = blas;
  for (int run = 0; run < kRuns; ++run) {
    const auto start = Clock::now();
    at::cpu::mm_out(result, left, right);
    const auto middle = Clock::now();
    at::native::mkldnn_matmul(left, right, result, 0, 1);
    onednn = std::min(onednn, Clock::now() - middle);
    blas = std::min(blas, middle - start);
  }
  return blas > least_gain() * onednn;
}

/// Of other layouts oneDNN would make a copy, where the BLAS needs none.
bool is_dense_matrix(const at::Tensor& matrix, std::int64_t dims) {
  if (matrix.dim() != dims || matrix.scalar_type() != at::kFloat || !matrix.is_cpu()) return false;
  const std::int64_t rows = matrix.size(-2);
  const std::int64_t columns = matrix.size(-1);
  const bool is_by_rows = matrix.stride(-1) == 1 && matrix.stride(-2) == columns;
  const bool is_by_columns = matrix.stride(-2) == 1 && matrix.stride(-1) == rows;
  return std::min(rows, columns) >= kThinnestMatrix && (is_by_rows || is_by_columns) &&
         (dims == 2 || matrix.stride(0) == rows * columns);
}

/// False for all that is wrong, so that LibTorch gives its usual error.
bool goes_to_onednn(const at::Tensor& left, const at::Tensor& right, std::int64_t dims) {
  if (!is_dense_matrix(left, dims) || !is_dense_matrix(right, dims) ||
      left.size(-1) != right.size(-2) || (dims == 3 && left.size(0) != right.size(0)) ||
      left.numel() < kFewestMultiplications / right.size(-1) ||
      !at::globalContext().userEnabledMkldnn()) {
    return false;
  }
  if (onednn_is_forced) return true;
  static const bool is_faster = measure_onednn_faster();
  return is_faster;
}

at::Tensor room_for_product(const at::Tensor& left, const at::Tensor& right) {
  c10::DimVector shape(left.sizes());
  shape.back() = right.size(-1);
  return at::empty(shape, left.options());
}

at::Tensor onednn_product(const at::Tensor& left, const at::Tensor& right) {
  at::Tensor result = room_for_product(left, right);
  at::native::mkldnn_matmul(left, right, result, 0, 1);
  return result;
}

at::Tensor routed_mm(const at::Tensor& left, const at::Tensor& right) {
  return goes_to_onednn(left, right, 2) ? onednn_product(left, right) : at::cpu::mm(left, right);
}

at::Tensor routed_bmm(const at::Tensor& left, const at::Tensor& right) {
  return goes_to_onednn(left, right, 3) ? onednn_product(left, right) : at::cpu::bmm(left, right);
}

at::Tensor routed_addmm(const at::Tensor& bias, const at::Tensor& left, const at::Tensor& right,
                        const at::Scalar& beta, const at::Scalar& alpha) {
  if (bias.scalar_type() != at::kFloat || !beta.equal(1) || !alpha.equal(1) ||
      !goes_to_onednn(left, right, 2) ||
      !at::is_expandable_to(bias.sizes(), {left.size(0), right.size(1)})) {
    return at::cpu::addmm(bias, left, right, beta, alpha);
  }
  at::Tensor result = room_for_product(left, right).copy_(bias);
  at::native::mkldnn_matmul(left, right, result, 1, 1);
  return result;
}

/// LibTorch warns when a kernel is replaced, which is the purpose here.
class IgnoreWarnings final : public c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

}  // namespace

void choose_cpu_matmul(CpuMatmul choice) {
  const bool is_routed = choice != CpuMatmul::kLibtorch && has_onednn();
  if (choice == CpuMatmul::kOnednn && !is_routed) {
    fail(
        "cpu_matmul is onednn, which needs a LibTorch with oneDNN and, on x86, a processor with "
        "AVX-512 or AVX-NE-CONVERT; choose auto");
  }
  onednn_is_forced = choice == CpuMatmul::kOnednn;
  // Never destroyed: operators may still run while the process exits.
  static auto& kernels = *new std::optional<torch::Library>;
  kernels.reset();
  if (!is_routed) return;

  IgnoreWarnings ignore;
  const c10::WarningUtils::WarningHandlerGuard quiet(&ignore);
  kernels.emplace(torch::Library::IMPL, "aten", c10::DispatchKey::CPU, __FILE__, __LINE__);
  kernels->impl("mm", TORCH_FN(routed_mm));
  kernels->impl("bmm", TORCH_FN(routed_bmm));
  kernels->impl("addmm", TORCH_FN(routed_addmm));
}

}  // namespace muster::core
