#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/NativeFunctions.h>
#include <ATen/autocast_mode.h>
#include <ATen/native/ForeachUtils.h>
#include <torch/library.h>

#include "core/tensor/operator_call.h"
#include "tests/mock/counts.h"
#include "tests/mock/device.h"

namespace muster::test::mock {
namespace {

using std::optional;

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

at::Tensor make_empty(at::IntArrayRef sizes, optional<at::ScalarType> dtype,
                      optional<at::Layout> /*layout*/, optional<at::Device> device,
                      optional<bool> /*pinned*/, optional<at::MemoryFormat> format) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(sizes, c10::GetAllocator(kDevice.type()), kKeys,
                                   c10::dtype_or_default(dtype), format);
}

at::Tensor make_strided(at::IntArrayRef sizes, at::IntArrayRef strides,
                        optional<at::ScalarType> dtype, optional<at::Layout> /*layout*/,
                        optional<at::Device> device, optional<bool> /*pinned*/) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(sizes, strides, c10::GetAllocator(kDevice.type()), kKeys,
                                           c10::dtype_or_default(dtype));
}

at::Tensor copy_values(const at::Tensor& source, const at::Tensor& destination) {
  const core::NoInterception kernel;
  on_host(destination, true).copy_(on_host(source, false));
  return destination;
}

at::Tensor copy_across(const at::Tensor& source, const at::Tensor& destination, bool non_blocking) {
  run_copy(source, destination, non_blocking, [&] { copy_values(source, destination); });
  return destination;
}

const at::Tensor& reshape_in_place(const at::Tensor& tensor, at::IntArrayRef sizes,
                                   optional<at::MemoryFormat> format) {
  const c10::DeviceGuard guard(tensor.device());
  return at::native::resize_(tensor, sizes, format);
}

/// CUDA's kernels for lists take only dense tensors of one type, and a limited number of them.
std::size_t launches_of(const core::OperatorCall& call) {
  constexpr std::size_t kForeachTensors = 110;
  constexpr std::size_t kFusedTensors = 36;
  const bool is_foreach = call.name().starts_with("aten::_foreach_");
  if (!is_foreach && !call.name().starts_with("aten::_fused_adam") &&
      !call.name().starts_with("aten::_fused_sgd")) {
    return 1;
  }
  const std::vector<at::Tensor> tensors = call.arguments().front().toTensorVector();
  bool is_fast = at::native::can_use_fast_route({at::TensorList(tensors)});
  if (is_foreach) {
    call.for_each_tensor([&](const at::Tensor& tensor, bool /*is_written*/) {
      is_fast &= tensor.is_cpu() || tensor.dtype() == tensors.front().dtype();
    });
  }
  if (!is_fast) return tensors.size();
  const std::size_t at_once = is_foreach ? kForeachTensors : kFusedTensors;
  const std::size_t kernels = (tensors.size() + at_once - 1) / at_once;
  // A norm also clears a buffer for its partial sums, and adds those up.
  return call.name() == "aten::_foreach_norm" ? kernels + 2 : kernels;
}

/// Whether the host needs a value of the result, or its shape.
bool makes_the_host_wait(const core::OperatorCall& call) {
  return call.op().hasTag(at::Tag::data_dependent_output) ||
         (call.op().hasTag(at::Tag::dynamic_output_shape) && call.name() != "aten::index");
}

void run_on_host(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  const core::NoInterception kernel;
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  core::OperatorCall call(op, keys, *stack);
  count_launches(launches_of(call));
  if (makes_the_host_wait(call)) wait_for_stream();
  std::vector<at::Tensor> on_cpu;
  std::vector<std::pair<at::Tensor, at::Tensor>> written;
  optional<c10::Device> device;
  call.for_each_tensor([&](const at::Tensor& tensor, bool is_written) {
    if (!tensor.is_cpu()) {
      TORCH_CHECK(device.value_or(tensor.device()) == tensor.device(), call.name(), " mixes ",
                  *device, " with ", tensor.device());
      device = tensor.device();
    }
    // As on a GPU, a single number may come from the CPU, and so may indices.
    TORCH_CHECK(!tensor.is_cpu() ||
                    (!is_written && (tensor.dim() == 0 || call.name().starts_with("aten::index"))),
                call.name(), " mixes the device with the CPU");
    on_cpu.push_back(on_host(tensor, is_written));
    if (is_written) written.emplace_back(on_cpu.back(), tensor);
  });
  c10::Stack host = core::map_tensors(
      call.arguments(),
      [next = on_cpu.begin()](const at::Tensor& /*tensor*/) mutable { return *next++; });
  for (c10::IValue& argument : host) {
    if (argument.isDevice()) device = std::exchange(argument, c10::Device(c10::kCPU)).toDevice();
  }
  op.callBoxed(host);

  for (const auto& [result, tensor] : written) {
    if (result.sizes() != tensor.sizes()) {
      copy_values(result, reshape_in_place(tensor, result.sizes(), {}));
    }
  }
  call.answer(core::map_tensors(host, [&](const at::Tensor& result) {
    const auto argument =
        std::ranges::find_if(written, [&](const auto& pair) { return pair.first.is_same(result); });
    return argument != written.end()
               ? argument->second
               : copy_values(result, at::empty_like(result, device.value_or(kDevice)));
  }));
}

// LibTorch has these two for GPUs alone. Autograd sees their parts, so they need no workspace.

at::Tensor with_bias(const at::Tensor& gates, const optional<at::Tensor>& bias) {
  return bias && bias->defined() ? gates + *bias : gates;
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> lstm_cell(const at::Tensor& of_input,
                                                         const at::Tensor& of_state,
                                                         const at::Tensor& cell,
                                                         const optional<at::Tensor>& input_bias,
                                                         const optional<at::Tensor>& state_bias) {
  const auto gates =
      (with_bias(of_input, input_bias) + with_bias(of_state, state_bias)).chunk(4, 1);
  const at::Tensor next = (gates[1].sigmoid() * cell) + (gates[0].sigmoid() * gates[2].tanh());
  return {gates[3].sigmoid() * next.tanh(), next, at::empty({0}, cell.options())};
}

std::tuple<at::Tensor, at::Tensor> gru_cell(const at::Tensor& of_input, const at::Tensor& of_state,
                                            const at::Tensor& state,
                                            const optional<at::Tensor>& input_bias,
                                            const optional<at::Tensor>& state_bias) {
  const auto left = with_bias(of_input, input_bias).chunk(3, 1);
  const auto right = with_bias(of_state, state_bias).chunk(3, 1);
  const at::Tensor fresh = (left[2] + ((left[0] + right[0]).sigmoid() * right[2])).tanh();
  return {fresh + ((left[1] + right[1]).sigmoid() * (state - fresh)),
          at::empty({0}, state.options())};
}

void register_cells(torch::Library& library) {
  library.impl("_thnn_fused_lstm_cell", &lstm_cell);
  library.impl("_thnn_fused_gru_cell", &gru_cell);
}

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, m) { register_cells(m); }
TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) { m.fallback(torch::CppFunction::makeFallthrough()); }
TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m) {
  KERNEL_PRIVATEUSEONE(addmm, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(linear, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(matmul, lower_precision_fp)
}

}  // namespace

void register_operators() {
  constexpr auto kKey = c10::DispatchKey::PrivateUse1;
  static auto* const all = new torch::Library(torch::Library::IMPL, "_", kKey, __FILE__, __LINE__);
  all->fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
  static auto* const aten =
      new torch::Library(torch::Library::IMPL, "aten", kKey, __FILE__, __LINE__);
  aten->impl("empty.memory_format", &make_empty);
  aten->impl("empty_strided", &make_strided);
  aten->impl("_copy_from", &copy_across);
  aten->impl("resize_", &reshape_in_place);
  register_cells(*aten);
  // LibTorch lets `set_data` cross between the CPU and CUDA, but not to a device that it does not
  // know.
  aten->impl("_has_compatible_shallow_copy_type", [](const at::Tensor& to, const at::Tensor& from) {
    return to.layout() == from.layout();
  });
  // Other devices get these as slow sequences of operators, or not at all.
  for (const char* name : {"convolution", "_convolution", "convolution_backward",
                           "native_layer_norm", "native_group_norm", "silu_backward"}) {
    aten->impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
  }
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    if (!name.name.starts_with("aten::_foreach_")) continue;
    aten->impl(c10::toString(name).c_str(),
               torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
  }
  // These only look at layouts, and are the same on every device.
  aten->impl("as_strided", &at::native::as_strided_tensorimpl);
  aten->impl("view", &at::native::view);
  aten->impl("_reshape_alias", &at::native::_reshape_alias);
  aten->impl("unfold", &at::native::unfold);
  aten->impl("view_as_real", &at::native::view_as_real);
  aten->impl("view_as_complex", &at::native::view_as_complex);
  aten->impl("is_set_to", &at::native::is_set_to);
  aten->impl("set_.source_Tensor", &at::native::set_tensor_);
  aten->impl("set_.source_Storage_storage_offset", &at::native::set_storage_cpu_);
}

}  // namespace muster::test::mock
