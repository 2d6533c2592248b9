#include "core/kernels/matmul.h"

#include <ATen/Context.h>
#include <ATen/ExpandUtils.h>
#include <ATen/Parallel.h>
#include <ATen/ops/addmm_cpu_dispatch.h>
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

at::Tensor room_for_product(const at::Tensor& left, const at::Tensor& right) {
  std::vector<std::int64_t> shape = left.sizes().vec();
  shape.back() = right.size(-1);
  return at::empty(shape, left.options());
}

at::Tensor product_by(Gemm routine, const at::Tensor& left, const at::Tensor& right) {
  at::Tensor result = room_for_product(left, right);
  gemm(routine, left, right, result, /*adds=*/false);
  return result;
}

at::Tensor routed_mm(const at::Tensor& left, const at::Tensor& right) {
  const Gemm routine = routine_for(left, right, 2);
  return routine == Gemm::kBlas ? at::cpu::mm(left, right) : product_by(routine, left, right);
}

at::Tensor routed_bmm(const at::Tensor& left, const at::Tensor& right) {
  const Gemm routine = routine_for(left, right, 3);
  return routine == Gemm::kBlas ? at::cpu::bmm(left, right) : product_by(routine, left, right);
}

at::Tensor routed_addmm(const at::Tensor& bias, const at::Tensor& left, const at::Tensor& right,
                        const at::Scalar& beta, const at::Scalar& alpha) {
  const Gemm routine = routine_for(left, right, 2);
  if (routine == Gemm::kBlas || bias.scalar_type() != at::kFloat || !beta.equal(1) ||
      !alpha.equal(1) || !at::is_expandable_to(bias.sizes(), {left.size(0), right.size(1)})) {
    return at::cpu::addmm(bias, left, right, beta, alpha);
  }
  at::Tensor result = room_for_product(left, right).copy_(bias);
  gemm(routine, left, right, result, /*adds=*/true);
  return result;
}

}  // namespace

void add_matmul_kernels(torch::Library& cpu, CpuMatmul choice, const Processor& processor) {
  matmul_choice = {processor, choice == CpuMatmul::kOnednn};
  if (matmul_choice.forces_onednn && !is_available(Gemm::kOnednn)) {
    fail(
        "cpu_matmul is onednn, which needs a LibTorch with oneDNN and, on x86, a processor with "
        "AVX-512 or AVX-NE-CONVERT; choose auto");
  }
  cpu.impl("mm", TORCH_FN(routed_mm));
  cpu.impl("bmm", TORCH_FN(routed_bmm));
  cpu.impl("addmm", TORCH_FN(routed_addmm));
}

}  // namespace muster::core
