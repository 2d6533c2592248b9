#pragma once

#include "core/layout/sliced_tensor.h"
#include "core/tensor/operator_call.h"

// How operators run on slices. See Note [Sliced tensors].
namespace muster::rules {

/// A call that has a sliced argument, and no partial sum. A rule either ends it and returns true,
/// or returns false on all ranks, and then the arguments are all-gathered.
using Rule = bool (*)(core::OperatorCall&);

/// The rule that an axis has of its own for an operator, or null.
using FindRule = Rule (*)(const c10::FunctionSchema&);
/// From now on, operators on that axis's sliced tensors come to its rules, and then to those below.
void install(core::SliceAxis axis, FindRule find);

bool pointwise_rule(core::OperatorCall& call);
/// Softmax and its like, along a dimension that is not sliced.
bool softmax_rule(core::OperatorCall& call);

/// `mm`, `addmm`, `bmm` and `baddbmm`.
bool product_rule(core::OperatorCall& call);

bool reduction_rule(core::OperatorCall& call);
bool norm_rule(core::OperatorCall& call);
bool cat_rule(core::OperatorCall& call);
bool index_select_rule(core::OperatorCall& call);
/// The backward passes of `slice` and `select`.
bool unslice_rule(core::OperatorCall& call);

// For the rules.

/// The tag of an all-gather for this call, by which a profile shows it.
std::string gather_tag(const core::OperatorCall& call);
/// Runs the call's operator on other arguments, and leaves the call open.
c10::Stack run_on(const core::OperatorCall& call, c10::Stack arguments);
/// Empty unless the tensor is an activation. What is computed from parameters or gradients alone is
/// the program's to keep, print or save, so it must be whole.
std::optional<core::Slice> activation_slice(const at::Tensor& tensor);
/// Collective. The sum of the ranks' terms.
at::Tensor sum_over_ranks(const at::Tensor& term, const core::Slicing& slicing);

}  // namespace muster::rules
