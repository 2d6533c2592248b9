#include "core/kernels/gpu/operators.h"

#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/ops/add_cuda_dispatch.h>
#include <ATen/ops/copy_compositeexplicitautograd_dispatch.h>
#include <ATen/ops/native_layer_norm_backward_cuda_dispatch.h>
#include <ATen/ops/sum_cuda_dispatch.h>
#include <torch/library.h>

#include "core/kernels/gpu/kernels.h"
#include "core/torch/quiet_override.h"

namespace muster::core::gpu {
namespace {

at::Tensor add_kernel(const at::Tensor& left, const at::Tensor& right, const at::Scalar& alpha) {
  const at::Tensor sum = try_add(left, right, alpha);
  return sum.defined() ? sum : at::cuda::add(left, right, alpha);
}

at::Tensor& copy_kernel(at::Tensor& target, const at::Tensor& source, bool non_blocking) {
  if (try_copy(target, source).defined()) return target;
  return at::compositeexplicitautograd::copy_(target, source, non_blocking);
}

at::Tensor sum_kernel(const at::Tensor& input, at::OptionalIntArrayRef dims, bool keepdim,
                      std::optional<at::ScalarType> dtype) {
  const at::Tensor sums = dims && !dtype ? try_sum(input, *dims, keepdim) : at::Tensor();
  return sums.defined() ? sums : at::cuda::sum(input, dims, keepdim, dtype);
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> layer_norm_backward_kernel(
    const at::Tensor& d_output, const at::Tensor& input, at::IntArrayRef shape,
    const at::Tensor& means, const at::Tensor& rstds, const std::optional<at::Tensor>& weight,
    const std::optional<at::Tensor>& bias, std::array<bool, 3> wanted) {
  if (wanted[0] && wanted[1] && weight && weight->defined() && weight->sizes() == shape) {
    const auto [d_input, d_weight, d_bias] =
        try_layer_norm_backward(d_output, input, means, rstds, *weight);
    if (d_input.defined()) return {d_input, d_weight, wanted[2] ? d_bias : at::Tensor()};
  }
  return at::cuda::native_layer_norm_backward(d_output, input, shape, means, rstds, weight, bias,
                                              wanted);
}

std::optional<torch::Library>& replacements() {
  // Never destroyed: operators may still run while the process exits.
  static auto& cuda = *new std::optional<torch::Library>;
  return cuda;
}

}  // namespace

bool uses_own_kernels() { return replacements().has_value(); }

void replace_kernels(bool replaces) {
  std::optional<torch::Library>& cuda = replacements();
  cuda.reset();
  if (!replaces) return;
  const QuietOverride quiet;
  cuda.emplace(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  cuda->impl("add.Tensor", TORCH_FN(add_kernel));
  cuda->impl("copy_", TORCH_FN(copy_kernel));
  cuda->impl("sum.dim_IntList", TORCH_FN(sum_kernel));
  cuda->impl("native_layer_norm_backward", TORCH_FN(layer_norm_backward_kernel));
}

bool has_widening_products(c10::Device gpu, at::ScalarType dtype) {
  constexpr int kAmpere = 8;
  return dtype == at::kHalf || at::cuda::getDeviceProperties(gpu.index())->major >= kAmpere;
}

}  // namespace muster::core::gpu
