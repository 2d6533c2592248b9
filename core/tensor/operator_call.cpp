#include "core/tensor/operator_call.h"

#include <algorithm>
#include <unordered_set>

namespace muster::core {

std::span<const c10::IValue> OperatorCall::arguments() const {
  return std::span(stack_).last(op_.schema().arguments().size());
}

OperatorCall::Needs OperatorCall::needs() const {
  static const std::unordered_set<std::string_view> metadata_only = {
      "aten::_has_compatible_shallow_copy_type", "aten::_has_same_storage_numel", "aten::is_set_to",
      "aten::is_same_size", "aten::is_pinned", "aten::result_type", "aten::size", "aten::stride",
      "aten::sym_size", "aten::sym_stride", "aten::sym_numel", "aten::empty_like",
      "aten::zeros_like", "aten::ones_like", "aten::full_like", "aten::rand_like",
      "aten::randn_like", "aten::new_empty", "aten::new_empty_strided", "aten::new_zeros",
      "aten::new_ones", "aten::new_full",
      // Views, though their schemas do not say so.
      "aten::_unsafe_view", "aten::unsafe_chunk", "aten::unsafe_split",
      "aten::unsafe_split_with_sizes"};
  if (metadata_only.contains(name())) return Needs::kMetadata;
  if (op_.hasTag(at::Tag::inplace_view)) {
    const bool replaces_memory = name().starts_with("aten::resize") || name() == "aten::set_";
    return replaces_memory ? Needs::kValues : Needs::kMetadata;
  }
  const auto& results = op_.schema().returns();
  const bool may_be_view =
      name() == "aten::type_as" || std::ranges::any_of(results, [](const c10::Argument& result) {
        return result.alias_info() != nullptr && !result.alias_info()->isWrite();
      });
  if (!may_be_view || !name().starts_with("aten::")) return Needs::kValues;
  return op_.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd)
             ? Needs::kDepends
             : Needs::kMetadata;
}

bool OperatorCall::writes_to(std::size_t argument) const {
  const c10::FunctionSchema& schema = op_.schema();
  const c10::Argument& formal = schema.arguments()[argument];
  if (formal.alias_info() != nullptr) return formal.alias_info()->isWrite();
  // The schemas of batch and instance norms do not tell that they update their statistics.
  if (!formal.name().starts_with("running_") || name().ends_with("backward") ||
      name().ends_with("_no_update") || name().ends_with("_no_training")) {
    return false;
  }
  for (const char* flag : {"training", "use_input_stats"}) {
    if (const auto index = schema.argumentIndexWithName(flag)) {
      return arguments()[static_cast<std::size_t>(*index)].toBool();
    }
  }
  return true;
}

void OperatorCall::run() {
  const NoInterception inner_operators;
  decompose();
}

void OperatorCall::decompose() {
  constexpr c10::DispatchKeySet kBelow(c10::DispatchKeySet::FULL_AFTER, kInterceptKey);
  op_.redispatchBoxed(keys_ & kBelow, &stack_);
}

void OperatorCall::restart(std::vector<c10::IValue> arguments) {
  answer(std::move(arguments));
  op_.callBoxed(stack_);
}

void OperatorCall::answer(std::vector<c10::IValue> results) {
  stack_.resize(stack_.size() - op_.schema().arguments().size());
  std::ranges::move(results, std::back_inserter(stack_));
}

std::vector<c10::IValue> map_tensors(c10::ArrayRef<c10::IValue> values,
                                     const std::function<at::Tensor(const at::Tensor&)>& replace) {
  const auto map_one = [&](const c10::IValue& value) {
    return value.isTensor() && value.toTensor().defined() ? replace(value.toTensor()) : value;
  };
  std::vector<c10::IValue> mapped;
  for (const c10::IValue& value : values) {
    if (!value.isList()) {
      mapped.push_back(map_one(value));
      continue;
    }
    c10::impl::GenericList list(value.toList().elementType());
    for (const c10::IValue& element : value.toListRef()) list.push_back(map_one(element));
    mapped.emplace_back(std::move(list));
  }
  return mapped;
}

}  // namespace muster::core
