#include "core/graph/operators.h"

#include <ATen/ScalarOps.h>

#include <algorithm>

#include "base/fail.h"
#include "base/text.h"

namespace muster::core::graph {
namespace {

/// They read files, print, start a backward pass, or take sizes, indices or addresses on trust.
bool reaches_outside_tensors(const std::string& name) {
  static const std::vector<std::string> patterns = {"aten::from_file",
                                                    "aten::_print",
                                                    "aten::_backward",
                                                    "aten::set",
                                                    "aten::set_",
                                                    "aten::set_data",
                                                    "aten::record_stream",
                                                    "aten::_reshape_alias*",
                                                    "aten::_unsafe_*index*",
                                                    "aten::_sparse_*",
                                                    "aten::sparse_*",
                                                    "aten::_nested_*",
                                                    "aten::_cufft_*",
                                                    "aten::_test_*"};
  return matches_any(patterns, name);
}

c10::TypePtr without_optional(const c10::TypePtr& type) {
  const auto optional = type->cast<c10::OptionalType>();
  return optional ? optional->getElementType() : type;
}

void fit_to_type(Operand& operand, const c10::TypePtr& type) {
  operand.type = type;
  if (operand.kind == Operand::Kind::kConstant) {
    operand.constant = converted(operand.constant, type);
  }
  if (operand.kind != Operand::Kind::kList) return;
  const auto list = without_optional(type)->cast<c10::ListType>();
  if (!list) fail("a list is given for a {}", type->str());
  operand.type = list->getElementType();
  for (Operand& element : operand.elements) fit_to_type(element, operand.type);
}

}  // namespace

c10::OperatorHandle find_operator(const std::string& name,
                                  const std::vector<std::string>& trusted) {
  const std::size_t dot = std::min(name.find('.'), name.size());
  const c10::OperatorName parts(name.substr(0, dot), name.substr(std::min(dot + 1, name.size())));
  const auto found = c10::Dispatcher::singleton().findSchema(parts);
  if (!found) {
    fail(
        "this program has no operator {:.200}; link the library that defines it, or export the "
        "model with the PyTorch of this LibTorch's version, and with ATen's operators alone",
        name);
  }
  const std::string space = name.substr(0, name.find("::"));
  if (space != "aten" && std::ranges::count(trusted, space) == 0) {
    fail("the operator {} is not ATen's; if you trust it, add \"{}\" to trusted_namespaces", name,
         space);
  }
  if (reaches_outside_tensors(parts.name)) {
    fail("the operator {} can reach outside its tensors; export the model without it", name);
  }
  if (parts.name == "aten::embedding_renorm_") {
    fail(
        "an embedding has max_norm, which would change its weight differently on each rank; export "
        "it without, and call renorm_() on the whole weight after each step");
  }
  return *found;
}

c10::IValue converted(c10::IValue value, const c10::TypePtr& type) {
  if (!type || !value.isScalar()) return value;
  const c10::Scalar number = value.toScalar();
  switch (without_optional(type)->kind()) {
    case c10::TypeKind::TensorType:
      return at::native::wrapped_scalar_tensor(number);
    case c10::TypeKind::FloatType:
      return number.toDouble();
    case c10::TypeKind::IntType:
      return value.isBool() ? number.toLong() : value;
    case c10::TypeKind::BoolType:
      return number.toBool();
    default:
      return value;
  }
}

void fit_to_argument(Operand& operand, const c10::Argument& argument) {
  const bool is_one_number = operand.kind == Operand::Kind::kValue ||
                             (operand.kind == Operand::Kind::kConstant && operand.constant.isInt());
  // As `kernel_size=3` stands for (3, 3).
  if (is_one_number && without_optional(argument.type())->kind() == c10::TypeKind::ListType) {
    const auto count = static_cast<std::size_t>(argument.N().value_or(1));
    operand = {.kind = Operand::Kind::kList, .elements = std::vector(count, operand)};
  }
  fit_to_type(operand, argument.type());
}

Node operator_node(const std::string& name, std::vector<Operand> operands) {
  Node node{.name = name, .op = find_operator(name, {}), .operands = std::move(operands)};
  const std::vector<c10::Argument>& arguments = node.op->schema().arguments();
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (i == node.operands.size()) {
      node.operands.push_back({.constant = *arguments[i].default_value()});
    }
    fit_to_argument(node.operands[i], arguments[i]);
  }
  return node;
}

}  // namespace muster::core::graph
