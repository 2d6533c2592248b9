#include "core/kernels/widening.h"

#include <ATen/ExpandUtils.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mm.h>

#include <algorithm>

#include "core/tensor/operator_call.h"

namespace muster::core {
namespace {

/// Matrices are widened in square panels of this side. They stay in the cache, and a large weight
/// needs no float32 copy.
constexpr std::int64_t kPanel = 1024;

/// Written only while no operator runs.
Processor widening_for;

bool is_widened(at::ScalarType dtype) {
  return (dtype == at::kBFloat16 && !widening_for.has_bf16) ||
         (dtype == at::kHalf && !widening_for.has_fp16);
}

/// What remains of a call's keys after ours.
c10::DispatchKeySet keys_below(c10::DispatchKeySet keys) {
  return keys &
         c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
}

/// Autocast would round the float32 tensors again, and autograd has seen the call already.
class InsideKernel {
  c10::impl::ExcludeDispatchKeyGuard no_autocast_{c10::autocast_dispatch_keyset};
  at::AutoDispatchBelowADInplaceOrView no_autograd_;
};

/// LibTorch's attention multiplies through MKL, which leaves AMD's instructions for bf16 unused.
bool is_attention_widened(at::ScalarType dtype) {
  return is_widened(dtype) || (dtype == at::kBFloat16 && widening_for.is_amd);
}

using WideningRule = bool (*)(at::ScalarType);

/// The type of the call's tensors, if it is to be widened. Empty for mixed ones too, so that
/// LibTorch gives its usual error.
std::optional<at::ScalarType> type_to_widen(const OperatorCall& call, c10::DispatchKeySet keys,
                                            WideningRule rule) {
  if (keys.highestPriorityTypeId() != c10::DispatchKey::CPU) return std::nullopt;
  const auto arguments = call.arguments();
  const at::Tensor& first = arguments.front().toTensor();
  if (!first.defined() || !rule(first.scalar_type())) return std::nullopt;
  // Attention's log-sum-exp is float32 and its mask may be, and an LSTM's workspace is bytes.
  const bool may_mix = call.name().ends_with("_backward") || call.name().ends_with("_for_cpu");
  bool is_alike = true;
  call.for_each_tensor([&](const at::Tensor& tensor, bool /*is_written*/) {
    is_alike &= tensor.scalar_type() == first.scalar_type() || (may_mix && !tensor.is_same(first));
  });
  return is_alike ? std::optional(first.scalar_type()) : std::nullopt;
}

/// For any operator that returns tensors, or writes one and returns that.
template <WideningRule Rule>
void run_in_float32(const c10::OperatorHandle& op, c10::DispatchKeySet all_keys,
                    c10::Stack* stack) {
  const c10::DispatchKeySet keys = keys_below(all_keys);
  OperatorCall call(op, keys, *stack);
  const std::optional<at::ScalarType> dtype = type_to_widen(call, keys, Rule);
  if (!dtype) {
    op.redispatchBoxed(keys, stack);
    return;
  }
  const InsideKernel inside;
  at::Tensor written;
  call.for_each_tensor([&](const at::Tensor& tensor, bool is_written) {
    if (is_written) written = tensor;
  });
  c10::Stack wide = map_tensors(call.arguments(), [&](const at::Tensor& tensor) {
    return tensor.scalar_type() == dtype ? tensor.to(at::kFloat) : tensor;
  });
  op.redispatchBoxed(keys, &wide);

  if (written.defined()) {
    const at::Tensor& result = wide.front().toTensor();
    at::native::resize_output(written, result.sizes());
    call.answer({written.copy_(result)});
    return;
  }
  for (std::size_t i = 0; i < wide.size(); ++i) {
    const at::Tensor result = wide[i].toTensor();
    const bool stays = !result.defined() || result.scalar_type() != at::kFloat ||
                       op.schema().returns()[i].name() == "logsumexp";
    if (!stays) wide[i] = result.to(*dtype);
  }
  call.answer(std::move(wide));
}

/// False for all that is wrong, so that LibTorch gives its usual error.
bool takes_panels(c10::DispatchKeySet keys, const at::Tensor& left, const at::Tensor& right) {
  if (keys.highestPriorityTypeId() != c10::DispatchKey::CPU || !is_widened(left.scalar_type()) ||
      right.dtype() != left.dtype() || left.dim() != 2 || right.dim() != 2 ||
      left.size(1) != right.size(0) || left.size(1) == 0) {
    return false;
  }
  // A linear layer on one token is bound by reading the weight, and LibTorch has a routine for it.
  return left.size(0) > 1 || right.stride(0) != 1;
}

/// `bias` may be undefined.
at::Tensor multiply_in_panels(const at::Tensor& bias, const at::Tensor& left,
                              const at::Tensor& right, const at::Scalar& beta,
                              const at::Scalar& alpha) {
  const InsideKernel inside;
  const auto panel = [](const at::Tensor& matrix, std::int64_t row, std::int64_t column) {
    return matrix.slice(0, row, row + kPanel).slice(1, column, column + kPanel);
  };
  at::Tensor result = at::empty({left.size(0), right.size(1)}, left.options());
  for (std::int64_t row = 0; row < result.size(0); row += kPanel) {
    // If it is the only one of its rows, it serves for all columns.
    const at::Tensor first_left = panel(left, row, 0).to(at::kFloat);
    for (std::int64_t column = 0; column < result.size(1); column += kPanel) {
      const at::Tensor first_right = panel(right, 0, column).to(at::kFloat);
      const at::Tensor sum =
          bias.defined() ? at::addmm(panel(bias.expand_as(result), row, column).to(at::kFloat),
                                     first_left, first_right, beta, alpha)
                         : at::mm(first_left, first_right);
      for (std::int64_t inner = kPanel; inner < left.size(1); inner += kPanel) {
        sum.addmm_(panel(left, row, inner).to(at::kFloat),
                   panel(right, inner, column).to(at::kFloat), 1, alpha);
      }
      panel(result, row, column).copy_(sum);
    }
  }
  return result;
}

at::Tensor widening_mm(c10::DispatchKeySet all_keys, const at::Tensor& left,
                       const at::Tensor& right) {
  const c10::DispatchKeySet keys = keys_below(all_keys);
  if (!takes_panels(keys, left, right)) return at::_ops::mm::redispatch(keys, left, right);
  return multiply_in_panels({}, left, right, 0, 1);
}

at::Tensor widening_addmm(c10::DispatchKeySet all_keys, const at::Tensor& bias,
                          const at::Tensor& left, const at::Tensor& right, const at::Scalar& beta,
                          const at::Scalar& alpha) {
  const c10::DispatchKeySet keys = keys_below(all_keys);
  if (!takes_panels(keys, left, right) || bias.dtype() != left.dtype() ||
      !at::is_expandable_to(bias.sizes(), {left.size(0), right.size(1)})) {
    return at::_ops::addmm::redispatch(keys, bias, left, right, beta, alpha);
  }
  return multiply_in_panels(bias, left, right, beta, alpha);
}

}  // namespace

void add_widening_kernels(torch::Library& above_cpu, const Processor& processor) {
  widening_for = processor;
  above_cpu.impl("mm", TORCH_FN(widening_mm));
  above_cpu.impl("addmm", TORCH_FN(widening_addmm));
  for (const char* name :
       {"mm.out", "addmm.out", "addmm_", "bmm", "bmm.out", "baddbmm", "baddbmm.out", "baddbmm_",
        "addbmm", "addbmm.out", "addbmm_", "_addmm_activation", "convolution",
        "convolution_backward", "mkldnn_rnn_layer", "mkldnn_rnn_layer_backward"}) {
    above_cpu.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_in_float32<is_widened>>());
  }
  for (const char* name : {"_scaled_dot_product_flash_attention_for_cpu",
                           "_scaled_dot_product_flash_attention_for_cpu_backward"}) {
    above_cpu.impl(
        name, torch::CppFunction::makeFromBoxedFunction<&run_in_float32<is_attention_widened>>());
  }
}

}  // namespace muster::core
