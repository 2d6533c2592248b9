#include "core/kernels/matmul.h"

#include <ATen/Context.h>
#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/Parallel.h>
#include <ATen/ops/addmm_cpu_dispatch.h>
#include <ATen/ops/baddbmm_cpu_dispatch.h>
#include <ATen/ops/bmm_cpu_dispatch.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mm_cpu_dispatch.h>

#include "base/fail.h"
#include "core/kernels/gemm.h"

namespace muster::core {
namespace {

/// Written only while no operator runs.
struct {
  Processor processor;
  bool forces_onednn = false;
} matmul_choice;

/// Of other layouts oneDNN would make a copy, where the BLAS needs none.
bool is_dense_matrix(const at::Tensor& matrix, std::int64_t dims) {
  if (matrix.dim() != dims || matrix.scalar_type() != at::kFloat || !matrix.is_cpu()) return false;
  const std::int64_t rows = matrix.size(-2);
  const std::int64_t columns = matrix.size(-1);
  const bool is_by_rows = matrix.stride(-1) == 1 && matrix.stride(-2) == columns;
  const bool is_by_columns = matrix.stride(-2) == 1 && matrix.stride(-1) == rows;
  return (is_by_rows || is_by_columns) && (dims == 2 || matrix.stride(0) == rows * columns);
}

/// The BLAS for all that is wrong, so that LibTorch gives its usual error.
Gemm routine_for(const at::Tensor& left, const at::Tensor& right, std::int64_t dims) {
  if (!is_dense_matrix(left, dims) || !is_dense_matrix(right, dims) ||
      left.size(-1) != right.size(-2) || (dims == 3 && left.size(0) != right.size(0)) ||
      !at::globalContext().userEnabledMkldnn()) {
    return Gemm::kBlas;
  }
  const GemmShape shape{left.size(-2), left.size(-1), right.size(-1), dims == 3 ? left.size(0) : 1,
                        right.stride(-1) == 1};
  if (matmul_choice.forces_onednn) return is_large(shape) ? Gemm::kOnednn : Gemm::kBlas;
  const Gemm routine = fastest_gemm(shape, matmul_choice.processor, at::get_num_threads());
  return at::hasMKL() && is_available(routine) ? routine : Gemm::kBlas;
}

/// A call of `addmm` or `baddbmm`, or with no bias of `mm` or `bmm`.
struct ProductCall {
  std::int64_t dims;
  at::Tensor left;
  at::Tensor right;
  at::Tensor bias{};
  at::Scalar beta = 0;
  at::Scalar alpha = 1;

  /// Stores the result in `destination`, or in a new tensor if that is undefined. Returns it, or
  /// an undefined tensor if the call is left to LibTorch.
  at::Tensor run(const at::Tensor& destination = {}) const {
    const Gemm routine = routine_for(left, right, dims);
    if (routine == Gemm::kBlas || beta.isComplex() || alpha.isComplex()) return {};
    std::vector<std::int64_t> shape = left.sizes().vec();
    shape.back() = right.size(-1);
    if (alpha.toFloat() == 0 || !takes_bias(shape) || !can_write_to(destination, shape)) return {};
    at::Tensor result = destination.defined() ? destination : at::empty(shape, left.options());
    if (beta.toFloat() != 0) result.copy_(bias.expand(shape));
    gemm(routine, left, right, result, beta.toFloat(), alpha.toFloat());
    return result;
  }

  bool takes_bias(at::IntArrayRef shape) const {
    return !bias.defined() ||
           (bias.scalar_type() == at::kFloat && at::is_expandable_to(bias.sizes(), shape));
  }

  bool can_write_to(const at::Tensor& destination, at::IntArrayRef shape) const {
    if (!destination.defined()) return true;
    const auto is_apart = [&](const at::Tensor& operand) {
      return at::get_overlap_status(destination, operand) == at::MemOverlapStatus::No;
    };
    return destination.scalar_type() == at::kFloat && destination.sizes() == shape &&
           destination.is_contiguous() && is_apart(left) && is_apart(right);
  }
};

/// The kernels of one operator's forms, for matrices or for batches of them.
template <std::int64_t Dims, auto Plain, auto PlainOut>
struct Products {
  static at::Tensor make(const at::Tensor& left, const at::Tensor& right) {
    at::Tensor result = ProductCall{Dims, left, right}.run();
    return result.defined() ? result : Plain(left, right);
  }

  static at::Tensor& store(const at::Tensor& left, const at::Tensor& right, at::Tensor& out) {
    return ProductCall{Dims, left, right}.run(out).defined() ? out : PlainOut(left, right, out);
  }
};

template <std::int64_t Dims, auto Plain, auto PlainOut, auto PlainInPlace>
struct SumsOfProducts {
  static at::Tensor make(const at::Tensor& bias, const at::Tensor& left, const at::Tensor& right,
                         const at::Scalar& beta, const at::Scalar& alpha) {
    at::Tensor result = ProductCall{Dims, left, right, bias, beta, alpha}.run();
    return result.defined() ? result : Plain(bias, left, right, beta, alpha);
  }

  static at::Tensor& store(const at::Tensor& bias, const at::Tensor& left, const at::Tensor& right,
                           const at::Scalar& beta, const at::Scalar& alpha, at::Tensor& out) {
    const bool is_done = ProductCall{Dims, left, right, bias, beta, alpha}.run(out).defined();
    return is_done ? out : PlainOut(bias, left, right, beta, alpha, out);
  }

  static at::Tensor& add(at::Tensor& sum, const at::Tensor& left, const at::Tensor& right,
                         const at::Scalar& beta, const at::Scalar& alpha) {
    const bool is_done = ProductCall{Dims, left, right, sum, beta, alpha}.run(sum).defined();
    return is_done ? sum : PlainInPlace(sum, left, right, beta, alpha);
  }
};

using Mm = Products<2, at::cpu::mm, at::cpu::mm_outf>;
using Bmm = Products<3, at::cpu::bmm, at::cpu::bmm_outf>;
using Addmm = SumsOfProducts<2, at::cpu::addmm, at::cpu::addmm_outf, at::cpu::addmm_>;
using Baddbmm = SumsOfProducts<3, at::cpu::baddbmm, at::cpu::baddbmm_outf, at::cpu::baddbmm_>;

}  // namespace

void add_matmul_kernels(torch::Library& cpu, CpuMatmul choice, const Processor& processor) {
  matmul_choice = {processor, choice == CpuMatmul::kOnednn};
  if (matmul_choice.forces_onednn && !is_available(Gemm::kOnednn)) {
    fail(
        "cpu_matmul is onednn, which needs a LibTorch with oneDNN and, on x86, a processor with "
        "AVX-512 or AVX-NE-CONVERT; choose auto");
  }
  cpu.impl("mm", TORCH_FN(Mm::make));
  cpu.impl("mm.out", TORCH_FN(Mm::store));
  cpu.impl("bmm", TORCH_FN(Bmm::make));
  cpu.impl("bmm.out", TORCH_FN(Bmm::store));
  cpu.impl("addmm", TORCH_FN(Addmm::make));
  cpu.impl("addmm.out", TORCH_FN(Addmm::store));
  cpu.impl("addmm_", TORCH_FN(Addmm::add));
  cpu.impl("baddbmm", TORCH_FN(Baddbmm::make));
  cpu.impl("baddbmm.out", TORCH_FN(Baddbmm::store));
  cpu.impl("baddbmm_", TORCH_FN(Baddbmm::add));
}

}  // namespace muster::core
