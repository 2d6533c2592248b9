// The fallback that finds an operator's rule, and all-gathers where there is none.

#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>
#include <fmt/format.h>

#include <unordered_map>

#include "core/autograd/backward_hooks.h"
#include "core/layout/operand_check.h"
#include "core/tensor/below_autograd.h"
#include "core/tensor/storage.h"
#include "core/torch/autocast.h"
#include "parallel/rules/rules.h"

namespace muster::rules {
namespace {

using core::OperatorCall;
using core::SlicedStorage;
using Role = SlicedStorage::Role;

struct Operand {
  std::shared_ptr<SlicedStorage> sliced;
  at::Tensor tensor;
  bool is_written;
};
using Operands = c10::SmallVector<Operand, 4>;

Operands sliced_operands(const OperatorCall& call) {
  Operands operands;
  call.for_each_tensor([&](const at::Tensor& tensor, bool is_written) {
    if (auto sliced = SlicedStorage::of_hollow(tensor)) {
      operands.push_back({std::move(sliced), tensor, is_written});
    }
  });
  return operands;
}

/// By axis.
std::array<std::atomic<FindRule>, 2> own_rules{};

Rule find_rule(const c10::OperatorHandle& op, core::SliceAxis axis) {
  static const std::unordered_map<std::string_view, Rule> named = {
      {"aten::mm", product_rule},
      {"aten::addmm", product_rule},
      {"aten::bmm", product_rule},
      {"aten::baddbmm", product_rule},
      {"aten::_softmax", softmax_rule},
      {"aten::_safe_softmax", softmax_rule},
      {"aten::_log_softmax", softmax_rule},
      {"aten::_softmax_backward_data", softmax_rule},
      {"aten::_log_softmax_backward_data", softmax_rule},
      {"aten::sum", reduction_rule},
      {"aten::mean", reduction_rule},
      {"aten::amax", reduction_rule},
      {"aten::norm", norm_rule},
      {"aten::cat", cat_rule},
      {"aten::stack", cat_rule},
      {"aten::index_select", index_select_rule},
      {"aten::slice_backward", unslice_rule},
      {"aten::select_backward", unslice_rule},
      // These lack the tag.
      {"aten::_to_copy", pointwise_rule},
      {"aten::copy_", pointwise_rule},
      {"aten::zero_", pointwise_rule},
      {"aten::fill_", pointwise_rule},
      {"aten::masked_fill", pointwise_rule},
      {"aten::masked_fill_", pointwise_rule},
      {"aten::rsub", pointwise_rule},
      {"aten::gelu_", pointwise_rule},
      {"aten::hardswish", pointwise_rule},
      {"aten::hardswish_backward", pointwise_rule},
      {"aten::hardtanh_backward", pointwise_rule},
      {"aten::elu_backward", pointwise_rule},
      {"aten::leaky_relu_backward", pointwise_rule},
      {"aten::mish_backward", pointwise_rule},
      {"aten::softplus_backward", pointwise_rule}};
  const c10::FunctionSchema& schema = op.schema();
  if (std::ranges::any_of(schema.arguments(), &c10::Argument::is_out)) return nullptr;
  if (const Rule own = own_rules.at(static_cast<std::size_t>(axis)).load()(schema)) return own;
  if (const auto found = named.find(schema.name()); found != named.end()) return found->second;
  const bool gives_one_tensor =
      schema.returns().size() == 1 &&
      schema.returns().front().type()->kind() == c10::TypeKind::TensorType;
  const bool is_pointwise = op.hasTag(at::Tag::pointwise) && gives_one_tensor &&
                            !op.hasTag(at::Tag::nondeterministic_seeded);
  return is_pointwise ? pointwise_rule : nullptr;
}

/// For an operator that reads no values itself. Not all views inherit their base's keys.
void pass_on(OperatorCall& call, const c10::Stack& stack) {
  call.decompose();
  const auto mark = [](const c10::IValue& value) {
    if (!value.isTensor() || !value.toTensor().defined()) return;
    const at::Tensor& result = value.toTensor();
    if (!result.key_set().has(core::kSlicedKey) && SlicedStorage::of(result)) {
      core::keys_of(result) = result.key_set().add(core::kSlicedKey);
    }
  };
  for (const c10::IValue& result : std::span(stack).last(call.op().schema().returns().size())) {
    mark(result);
    if (result.isTensorList()) std::ranges::for_each(result.toListRef(), mark);
  }
}

/// The gradients that several column-wise layers give their common input are added before they are
/// all-reduced, and not after. Returns whether it has ended the call.
bool run_on_partial_sums(OperatorCall& call, const Operands& operands) {
  const bool adds = call.name() == "aten::add" || call.name() == "aten::add_";
  const bool widens = call.name() == "aten::_to_copy" &&
                      call.arguments()[1].toOptional<at::ScalarType>() == at::kFloat &&
                      call.arguments()[3].toOptional<c10::Device>().value_or(
                          operands.front().tensor.device()) == operands.front().tensor.device();
  const auto is_term = [&](const Operand& operand) {
    return operand.sliced->role == Role::kPartialSum;
  };
  const Operand& first = operands.front();
  core::ProcessGroup& group = first.sliced->group();
  const core::SliceAxis axis = first.sliced->axis;
  std::size_t tensors = 0;
  call.for_each_tensor([&](const at::Tensor& /*tensor*/, bool /*is_written*/) { ++tensors; });
  // A weight's gradient stays a partial sum until its strategy has it.
  const bool is_context = axis == core::SliceAxis::kContext;
  const bool scales = is_context && operands.size() == 1 &&
                      (call.name() == "aten::mul" || call.name() == "aten::mul_");
  const bool is_linear =
      widens || scales || (adds && tensors == 2 && (is_context || operands.size() == 2));
  if (!is_linear || !std::ranges::all_of(operands, is_term) ||
      call.writes_to(0) != first.is_written ||
      std::ranges::any_of(call.op().schema().arguments(), &c10::Argument::is_out)) {
    return false;
  }

  const auto given = call.arguments();
  c10::Stack arguments = core::map_tensors(c10::ArrayRef<c10::IValue>(given.data(), given.size()),
                                           [&](const at::Tensor& tensor) {
                                             at::Tensor term = core::term_of(tensor);
                                             if (term.defined()) return term;
                                             return adds ? tensor.div(group.size()) : tensor;
                                           });
  const at::Tensor term = run_on(call, std::move(arguments)).front().toTensor();
  call.answer({first.is_written ? first.tensor : sum_over_ranks(term, {&group, 0, {}, axis})});
  return true;
}

void run_on_whole(OperatorCall& call, const Operands& operands) {
  const std::string tag = gather_tag(call);
  c10::SmallVector<std::pair<const Operand*, c10::Storage>, 4> held;
  const auto release = c10::make_scope_exit([&] {
    for (const auto& [operand, storage] : held) operand->sliced->release(storage);
  });
  for (const Operand& operand : operands) {
    if (operand.sliced->is_state()) {
      operand.sliced->hold(operand.tensor.storage(), tag);
      held.emplace_back(&operand, operand.tensor.storage());
    } else {
      core::unsliced(operand.tensor, tag);
    }
  }
  call.decompose();
  for (const auto& [operand, storage] : held) {
    if (!operand->is_written) continue;
    if (SlicedStorage::of(operand->tensor)) {
      const core::LocalOperators local;
      core::require_same_on_all_ranks(operand->tensor, *operand->sliced);
    }
    operand->sliced->write_back();
  }
}

/// A cast of a weight stays sliced if it goes on into the model's computation. One that neither
/// autocast nor autograd has a part in is a copy, which the program may save on one rank alone.
bool copies_weight(const OperatorCall& call, const Operand& source) {
  return call.name() == "aten::_to_copy" && source.sliced->role == Role::kParameter &&
         !(source.tensor.requires_grad() && c10::GradMode::is_enabled()) &&
         !core::is_in_autocast_rule(source.tensor.device().type());
}

/// Returns whether a rule of the axis has ended the call.
bool run_rule(OperatorCall& call, const Operands& operands, core::SliceAxis axis) {
  if (copies_weight(call, operands.front())) return false;
  const core::LocalOperators local;
  if (run_on_partial_sums(call, operands)) return true;
  for (const Operand& operand : operands) {
    if (operand.sliced->role == Role::kPartialSum) core::unsliced(operand.tensor, {});
  }
  const Rule rule = sliced_operands(call).empty() ? nullptr : find_rule(call.op(), axis);
  return rule != nullptr && rule(call);
}

/// If it returns false, no argument is sliced along that axis any more.
bool run_context_rule(OperatorCall& call) {
  const core::AxisScope context(core::SliceAxis::kContext);
  const Operands operands = sliced_operands(call);
  if (operands.empty()) return false;
  if (run_rule(call, operands, core::SliceAxis::kContext)) return true;
  for (const Operand& operand : operands) core::unsliced(operand.tensor, gather_tag(call));
  return false;
}

void dispatch_sliced(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  const core::AxisScope both(std::nullopt);
  OperatorCall call(op, keys, *stack);
  Operands operands = sliced_operands(call);
  if (operands.empty() || call.needs() != OperatorCall::Needs::kValues ||
      core::is_composite(op, operands.front().tensor.options().computeDispatchKey())) {
    pass_on(call, *stack);
    return;
  }
  const auto is_outer = [](const Operand& operand) {
    return operand.sliced->axis == core::SliceAxis::kContext;
  };
  if (std::ranges::any_of(operands, is_outer)) {
    if (run_context_rule(call)) return;
    operands = sliced_operands(call);
  }
  if (operands.empty() || !run_rule(call, operands, core::SliceAxis::kTensor)) {
    run_on_whole(call, sliced_operands(call));
  }
}

}  // namespace

void install(core::SliceAxis axis, FindRule find) {
  own_rules.at(static_cast<std::size_t>(axis)) = find;
  core::handle_sliced_tensors(dispatch_sliced);
}

std::string gather_tag(const OperatorCall& call) {
  return fmt::format("all-gathering a sliced argument of {}", call.name());
}

c10::Stack run_on(const OperatorCall& call, c10::Stack arguments) {
  call.op().callBoxed(arguments);
  return arguments;
}

std::optional<core::Slice> activation_slice(const at::Tensor& tensor) {
  const auto sliced = SlicedStorage::of(tensor);
  return sliced && !sliced->is_state() ? core::slice_of(tensor) : std::nullopt;
}

at::Tensor sum_over_ranks(const at::Tensor& term, const core::Slicing& slicing) {
  at::Tensor sum = core::make_partial_sum(term, *slicing.group, slicing.axis);
  // A forward pass gives the program ordinary tensors, and so does a backward pass by its end.
  if (!core::in_backward_pass() || c10::GradMode::is_enabled()) return core::unsliced(sum, {});
  core::complete_with_pass(sum);
  return sum;
}

}  // namespace muster::rules
