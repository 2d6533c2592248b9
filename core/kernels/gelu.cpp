#include "core/kernels/gelu.h"

#include <ATen/ops/empty_like.h>
#include <ATen/ops/gelu_backward_cpu_dispatch.h>
#include <ATen/ops/gelu_cpu_dispatch.h>

#include <algorithm>

#include "core/half_types.h"
#include "core/kernels/loops.h"
#include "core/kernels/parallel_for.h"

namespace muster::core {
namespace {

constexpr std::int64_t kGeluGrain = 16384;

bool takes_gelu_loop(const at::Tensor& input, std::string_view approximate) {
  const at::ScalarType dtype = input.scalar_type();
  return approximate == "tanh" && input.is_cpu() && input.is_non_overlapping_and_dense() &&
         (dtype == at::kFloat || is_half_type(dtype));
}

/// Calls `loop` on runs of the inputs, which are laid out alike, and of the result.
template <typename Loop, typename... Tensors>
at::Tensor map_floats(Loop loop, const at::Tensor& first, const Tensors&... others) {
  if (first.scalar_type() != at::kFloat) {
    return map_floats(loop, first.to(at::kFloat), others.to(at::kFloat)...).to(first.scalar_type());
  }
  at::Tensor result = at::empty_like(first);
  auto* output = result.mutable_data_ptr<float>();
  parallel_for(first.numel(), kGeluGrain, [&](std::int64_t begin, std::int64_t end) {
    const auto run = [&](auto* start) { return std::span(start + begin, start + end); };
    loop(run(first.const_data_ptr<float>()), run(others.template const_data_ptr<float>())...,
         run(output));
  });
  return result;
}

at::Tensor gelu_kernel(const at::Tensor& input, std::string_view approximate) {
  if (!takes_gelu_loop(input, approximate)) return at::cpu::gelu(input, approximate);
  return map_floats(loops::gelu, input);
}

at::Tensor gelu_backward_kernel(const at::Tensor& gradient, const at::Tensor& input,
                                std::string_view approximate) {
  if (!takes_gelu_loop(input, approximate) || gradient.sizes() != input.sizes() ||
      gradient.strides() != input.strides() || gradient.dtype() != input.dtype()) {
    return at::cpu::gelu_backward(gradient, input, approximate);
  }
  return map_floats(loops::gelu_backward, gradient, input);
}

}  // namespace

void add_gelu_kernels(torch::Library& cpu) {
  cpu.impl("gelu", TORCH_FN(gelu_kernel));
  cpu.impl("gelu_backward", TORCH_FN(gelu_backward_kernel));
}

}  // namespace muster::core
