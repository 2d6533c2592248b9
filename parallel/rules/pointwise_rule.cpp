// Operators whose result is sliced as their arguments are.

#include <ATen/ExpandUtils.h>
#include <c10/util/strides.h>

#include "core/layout/operand_check.h"
#include "parallel/rules/rules.h"

namespace muster::rules {
namespace {

using core::SlicedStorage;

std::vector<at::Tensor> tensors_of(const core::OperatorCall& call) {
  std::vector<at::Tensor> tensors;
  call.for_each_tensor(
      [&](const at::Tensor& tensor, bool /*is_written*/) { tensors.push_back(tensor); });
  return tensors;
}

/// The call's arguments on this rank, for a result of that many dimensions that is sliced so.
c10::Stack broadcast_parts(const core::OperatorCall& call, std::int64_t dims,
                           const core::Slicing& slicing) {
  const std::string tag = gather_tag(call);
  const auto given = call.arguments();
  return core::map_tensors(
      c10::ArrayRef<c10::IValue>(given.data(), given.size()), [&](const at::Tensor& tensor) {
        const std::int64_t dim = slicing.dim - (dims - tensor.dim());
        const bool is_broadcast = dim < 0 || tensor.size(dim) == 1;
        return is_broadcast ? core::unsliced(tensor, tag)
                            : core::local_part(tensor, slicing.along(dim), tag);
      });
}

std::optional<at::MemoryFormat> memory_format_of(const core::OperatorCall& call) {
  const auto index = call.op().schema().argumentIndexWithName("memory_format");
  return index ? call.arguments()[*index].toOptional<at::MemoryFormat>() : std::nullopt;
}

/// Moving a tensor, or making it float64 as printing does, is how a program takes values out.
bool takes_values_out(const core::OperatorCall& call) {
  if (call.name() != "aten::_to_copy") return false;
  const auto arguments = call.arguments();
  const c10::Device device = arguments[0].toTensor().device();
  return arguments[1].toOptional<at::ScalarType>() == at::kDouble ||
         arguments[2].toOptional<at::Layout>().value_or(at::kStrided) != at::kStrided ||
         arguments[3].toOptional<c10::Device>().value_or(device) != device ||
         arguments[4].toOptional<bool>().value_or(false);
}

/// Whether it casts a weight to a half type for the model's use, and so stands for that weight.
bool casts_weight(const core::OperatorCall& call) {
  if (call.name() != "aten::_to_copy") return false;
  const at::Tensor& source = call.arguments()[0].toTensor();
  const auto dtype = call.arguments()[1].toOptional<at::ScalarType>();
  return SlicedStorage::of(source)->role == SlicedStorage::Role::kParameter &&
         source.scalar_type() == at::kFloat && dtype && at::isReducedFloatingType(*dtype);
}

/// Collective. If they differed between the ranks, the slices would no longer belong together.
void check_operands(const core::OperatorCall& call, SlicedStorage& written) {
  for (const c10::IValue& argument : call.arguments()) {
    if (argument.isDouble() || argument.isInt()) {
      written.note_operand(argument.toScalar().toDouble());
    }
    if (!argument.isTensor() || !argument.toTensor().defined()) continue;
    const at::Tensor& operand = argument.toTensor();
    if (SlicedStorage::of(operand)) continue;
    operand.dim() > 0 ? core::require_same_on_all_ranks(operand, written)
                      : written.note_operand(operand);
  }
}

bool write_in_place(core::OperatorCall& call, const std::vector<at::Tensor>& tensors) {
  const at::Tensor& self = tensors.front();
  const auto slice = core::slice_of(self);
  const auto fits = [&](const at::Tensor& other) {
    return at::is_expandable_to(other.sizes(), self.sizes());
  };
  if (!slice || !std::ranges::all_of(tensors, fits)) return false;
  const auto sliced = SlicedStorage::of(self);
  if (sliced->is_state()) check_operands(call, *sliced);
  c10::Stack arguments = broadcast_parts(call, self.dim(), slice->slicing);
  // Another argument may be a view of the same storage, and have made that whole.
  if (!SlicedStorage::of_hollow(self)) return false;
  run_on(call, std::move(arguments));
  sliced->note_write();
  call.answer({self});
  return true;
}

}  // namespace

bool pointwise_rule(core::OperatorCall& call) {
  const std::vector<at::Tensor> tensors = tensors_of(call);
  const auto is_strided = [](const at::Tensor& tensor) { return tensor.layout() == at::kStrided; };
  if (!std::ranges::all_of(tensors, is_strided)) return false;
  if (call.writes_to(0)) return write_in_place(call, tensors);
  const auto format = memory_format_of(call).value_or(at::MemoryFormat::Preserve);
  const bool keeps_order = format == at::MemoryFormat::Preserve;
  if (takes_values_out(call) || (!keeps_order && format != at::MemoryFormat::Contiguous)) {
    return false;
  }
  c10::DimVector sizes;
  for (const at::Tensor& tensor : tensors) sizes = at::infer_size_dimvector(sizes, tensor.sizes());
  const std::int64_t dims = std::ssize(sizes);

  std::optional<core::Slicing> slicing;
  for (const at::Tensor& tensor : tensors) {
    const auto slice = casts_weight(call) ? core::slice_of(tensor) : activation_slice(tensor);
    if (!slice) continue;
    slicing = slice->slicing.along(slice->slicing.dim + dims - tensor.dim());
    break;
  }
  if (!slicing) return false;

  // As LibTorch does, it keeps the order of the dimensions in memory.
  const auto model = std::ranges::find_if(tensors, [&](const at::Tensor& tensor) {
    return tensor.sizes() == at::IntArrayRef(sizes) && tensor.numel() > 0;
  });
  const std::vector<std::int64_t> strides = keeps_order && model != tensors.end()
                                                ? at::infer_dense_strides(sizes, model->strides())
                                                : std::vector<std::int64_t>();
  const at::Tensor local = run_on(call, broadcast_parts(call, dims, *slicing)).front().toTensor();
  call.answer({core::make_sliced(local, *slicing, strides)});
  return true;
}

bool softmax_rule(core::OperatorCall& call) {
  const auto index = call.op().schema().argumentIndexWithName("dim");
  for (const at::Tensor& tensor : tensors_of(call)) {
    const auto slice = activation_slice(tensor);
    if (!slice) continue;
    const std::int64_t dim = c10::maybe_wrap_dim(call.arguments()[*index].toInt(), tensor.dim());
    if (dim == slice->slicing.dim) return false;
    const c10::Stack results = run_on(call, broadcast_parts(call, tensor.dim(), slice->slicing));
    call.answer({core::make_sliced(results.front().toTensor(), slice->slicing)});
    return true;
  }
  return false;
}

}  // namespace muster::rules
