// Operators that reduce, join or select, and so change a tensor's shape.

#include <ATen/WrapDimUtilsMulti.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/slice_backward.h>

#include <ATen/native/TypeProperties.h>
#include <cmath>

#include "core/tensor/storage.h"
#include "parallel/rules/rules.h"

namespace muster::rules {

namespace {

/// The backward pass of a `slice` that has cut off the ends of the sliced dimension, which had
/// `size` indices. The zeros go to the ranks that have their neighbours.
bool pad_slices(core::OperatorCall& call, const core::Slice& slice, std::int64_t size) {
  const auto arguments = call.arguments();
  if (arguments[5].toInt() != 1) return false;
  const core::Partition& owners = slice.slicing.owners;
  const std::int64_t start = arguments[3].toInt();
  const std::int64_t before = std::max<std::int64_t>(start < 0 ? start + size : start, 0);
  const std::int64_t after = size - before - owners.size();
  const int first = owners.runs().front().owner;
  const int last = owners.runs().back().owner;
  core::Slicing slicing = slice.slicing;
  slicing.owners = {};
  slicing.owners.append(before, first);
  slicing.owners.append(owners);
  slicing.owners.append(after, last);

  const int own = slicing.group->rank();
  const std::int64_t skipped = own == first ? before : 0;
  std::vector<std::int64_t> sizes = slice.local.sizes().vec();
  const std::int64_t count = std::exchange(sizes[slicing.dim], slicing.own_count());
  call.answer({core::make_sliced(
      at::slice_backward(slice.local, sizes, slicing.dim, skipped, skipped + count, 1), slicing)});
  return true;
}

}  // namespace

bool reduction_rule(core::OperatorCall& call) {
  c10::Stack arguments(call.arguments().begin(), call.arguments().end());
  const at::Tensor input = arguments[0].toTensor();
  const auto slice = activation_slice(input);
  const c10::FunctionSchema& schema = call.op().schema();
  if (!slice || schema.overload_name().find("name") != std::string::npos) return false;
  const auto index = schema.argumentIndexWithName("dim");
  const bool has_dims = index && !arguments[*index].isNone();
  const std::vector<std::int64_t> dims =
      has_dims ? arguments[*index].toIntVector() : std::vector<std::int64_t>();
  const auto reduced = at::dim_list_to_bitset(dims, input.dim());
  const core::Slicing& slicing = slice->slicing;
  const bool crosses_ranks = dims.empty() || reduced[slicing.dim];
  if (crosses_ranks && (call.name() != "aten::sum" || !input.is_floating_point())) return false;

  const bool keeps_dims = !crosses_ranks && arguments[*index + 1].toBool();
  arguments[0] = slice->local;
  const at::Tensor local = run_on(call, std::move(arguments)).front().toTensor();
  if (crosses_ranks) {
    call.answer({sum_over_ranks(local.contiguous(), slicing)});
    return true;
  }
  std::int64_t dim = slicing.dim;
  for (std::int64_t i = 0; !keeps_dims && i < slicing.dim; ++i) dim -= reduced[i] ? 1 : 0;
  call.answer({core::make_sliced(local, slicing.along(dim))});
  return true;
}

// For LibTorch's `clip_grad_norm_`.
bool norm_rule(core::OperatorCall& call) {
  const auto arguments = call.arguments();
  const at::Tensor input = arguments[0].toTensor();
  if (arguments.size() != 2 || !input.is_floating_point() || !core::fills_its_storage(input)) {
    return false;
  }
  const double type = arguments[1].toScalar().toDouble();
  if (type <= 0 || std::isinf(type)) return false;
  const auto sliced = core::SlicedStorage::of(input);
  const at::Tensor total = sliced->shard.local.norm(type).to(at::kDouble).pow(type);
  sliced->group().run_in_stream(
      core::all_reduce("taking the norm of a sliced tensor", total, Reduction::kSum));
  call.answer({total.pow(1 / type).to(input.scalar_type())});
  return true;
}

bool cat_rule(core::OperatorCall& call) {
  std::vector<at::Tensor> tensors = call.arguments()[0].toTensorVector();
  if (!call.arguments()[1].isInt()) return false;
  const bool stacks = call.name() == "aten::stack";
  // `cat` passes over empty vectors, with which a key-value cache starts, but for their type.
  const auto is_placeholder = [](const at::Tensor& tensor) {
    return tensor.dim() == 1 && tensor.numel() == 0;
  };
  const at::ScalarType dtype = at::native::result_type(tensors);
  if (!stacks) std::erase_if(tensors, is_placeholder);
  if (tensors.empty() || at::native::result_type(tensors) != dtype) return false;
  const std::int64_t dims = tensors.front().dim() + (stacks ? 1 : 0);
  const std::int64_t dim = c10::maybe_wrap_dim(call.arguments()[1].toInt(), dims);
  std::optional<core::Slicing> lead;
  for (at::Tensor& tensor : tensors) {
    if (stacks && dim <= tensor.dim()) tensor = tensor.unsqueeze(dim);
    if (tensor.dim() != dims) return false;
    if (const auto slice = lead ? std::nullopt : activation_slice(tensor)) lead = slice->slicing;
  }
  if (!lead) return false;

  // Along the sliced dimension, each brings its own owners.
  core::Slicing slicing =
      lead->dim == dim ? core::Slicing{lead->group, dim, {}, lead->axis} : *lead;
  std::vector<at::Tensor> parts;
  for (const at::Tensor& tensor : tensors) {
    if (lead->dim != dim) {
      if (tensor.size(lead->dim) != lead->owners.size()) return false;
      parts.push_back(core::local_part(tensor, *lead, gather_tag(call)));
      continue;
    }
    const auto slice = activation_slice(tensor);
    if (!slice || slice->slicing.dim != dim) return false;
    slicing.owners.append(slice->slicing.owners);
    parts.push_back(slice->local);
  }
  call.answer({core::make_sliced(at::cat(parts, dim), slicing)});
  return true;
}

bool index_select_rule(core::OperatorCall& call) {
  const auto arguments = call.arguments();
  const at::Tensor input = arguments[0].toTensor();
  const auto slice = activation_slice(input);
  if (!slice || !arguments[1].isInt()) return false;
  const std::int64_t dim = c10::maybe_wrap_dim(arguments[1].toInt(), input.dim());
  if (dim == slice->slicing.dim) return false;
  const at::Tensor index = core::unsliced(arguments[2].toTensor(), gather_tag(call));
  call.answer({core::make_sliced(slice->local.index_select(dim, index), slice->slicing)});
  return true;
}

bool unslice_rule(core::OperatorCall& call) {
  c10::Stack arguments(call.arguments().begin(), call.arguments().end());
  const auto slice = activation_slice(arguments[0].toTensor());
  if (!slice) return false;
  std::vector<std::int64_t> sizes = arguments[1].toIntVector();
  const std::int64_t cut = c10::maybe_wrap_dim(arguments[2].toInt(), std::ssize(sizes));
  std::int64_t dim = slice->slicing.dim;
  if (call.name() == "aten::select_backward" && cut <= dim) ++dim;
  if (cut == dim) return pad_slices(call, *slice, sizes[dim]);
  sizes[dim] = slice->slicing.own_count();
  arguments[0] = slice->local;
  arguments[1] = sizes;
  const at::Tensor local = run_on(call, std::move(arguments)).front().toTensor();
  call.answer({core::make_sliced(local, slice->slicing.along(dim))});
  return true;
}

}  // namespace muster::rules
