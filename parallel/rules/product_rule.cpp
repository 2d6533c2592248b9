// Matrix products, where column-wise and row-wise layers differ.

#include <ATen/ExpandUtils.h>

#include "core/layout/operand_check.h"
#include "parallel/rules/rules.h"

namespace muster::rules {
namespace {

/// The slicings that a product's operands are given, and that its result has. Empty: whole.
struct ProductSlicings {
  std::optional<core::Slicing> left;
  std::optional<core::Slicing> right;
  /// Empty if the ranks compute terms of a sum.
  std::optional<core::Slicing> result;
};

ProductSlicings slicings_for(const core::Slicing& lead, bool is_left, std::int64_t dims) {
  const std::int64_t rows = dims - 2;
  const std::int64_t columns = dims - 1;
  if (lead.dim < rows) return {lead, lead, lead};
  if (lead.dim == (is_left ? columns : rows)) return {lead.along(columns), lead.along(rows), {}};
  return is_left ? ProductSlicings{lead, {}, lead} : ProductSlicings{{}, lead, lead};
}

/// Empty for a gradient, which an optimizer may multiply into state of its own.
std::optional<core::Slice> operand_slice(const at::Tensor& tensor) {
  const auto sliced = core::SlicedStorage::of(tensor);
  return sliced && sliced->role != core::SlicedStorage::Role::kGradient ? core::slice_of(tensor)
                                                                        : std::nullopt;
}

}  // namespace

bool product_rule(core::OperatorCall& call) {
  if (!call.op().schema().overload_name().empty()) return false;
  c10::Stack arguments(call.arguments().begin(), call.arguments().end());
  const bool has_bias = call.name() == "aten::addmm" || call.name() == "aten::baddbmm";
  const std::size_t first = has_bias ? 1 : 0;
  const at::Tensor left = arguments[first].toTensor();
  const at::Tensor right = arguments[first + 1].toTensor();
  const std::int64_t dims = call.name().ends_with("bmm") ? 3 : 2;
  // LibTorch tells of wrong shapes.
  if (left.dim() != dims || right.dim() != dims || left.size(-1) != right.size(-2) ||
      (dims == 3 && left.size(0) != right.size(0))) {
    return false;
  }
  std::vector<std::int64_t> sizes = left.sizes().vec();
  sizes.back() = right.size(-1);
  if (has_bias && !at::is_expandable_to(arguments[0].toTensor().sizes(), sizes)) return false;

  // A weight is mostly on the right, and it is the activation that gives way to it.
  const auto of_left = operand_slice(left);
  const auto of_right = operand_slice(right);
  if (!of_left && !of_right) return false;
  const bool left_leads = !of_right || (of_left && core::SlicedStorage::of(left)->is_state());
  const core::Slicing& lead = (left_leads ? of_left : of_right)->slicing;
  const auto slicings = slicings_for(lead, left_leads, dims);
  if (const at::Tensor& other = left_leads ? right : left;
      lead.axis == core::SliceAxis::kTensor && !core::SlicedStorage::of_hollow(other)) {
    core::spot_check_operand(other, *core::SlicedStorage::of(left_leads ? left : right));
  }

  const std::string tag = gather_tag(call);
  const auto part = [&](const at::Tensor& tensor, const std::optional<core::Slicing>& slicing) {
    return slicing ? core::local_part(tensor, *slicing, tag) : core::unsliced(tensor, tag);
  };
  arguments[first] = part(left, slicings.left);
  arguments[first + 1] = part(right, slicings.right);
  if (has_bias) {
    arguments[0] = part(arguments[0].toTensor().expand(sizes), slicings.result);
    // Of the terms of a sum, the first has the bias.
    if (!slicings.result && lead.group->rank() > 0) arguments[3] = 0;
  }
  const at::Tensor local = run_on(call, std::move(arguments)).front().toTensor();
  call.answer({slicings.result ? core::make_sliced(local, *slicings.result)
                               : sum_over_ranks(local.contiguous(), lead)});
  return true;
}

}  // namespace muster::rules
