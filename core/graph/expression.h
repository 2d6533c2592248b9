#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/graph/arithmetic.h"

namespace muster::core::graph {

/// A size as SymPy prints it, or a guard as Python does. It is read as data, and can only compute.
class Expression {
 public:
  /// By a symbol's name, as `s17`, or by a guard's own words, as `L['x'].size()[0]`.
  using Variables = std::map<std::string, c10::IValue, std::less<>>;

  static constexpr std::size_t kMaxLength = 1'000'000;
  static constexpr int kMaxDepth = 300;

  /// Throws for anything but numbers, variables and the functions of `find_arithmetic`.
  static Expression parse(std::string_view text);
  static Expression constant(c10::IValue value);

  /// Empty if a variable has no value.
  std::optional<c10::IValue> evaluate(const Variables& variables) const;
  /// Each as often as it stands there.
  std::vector<std::string> variables() const;
  bool is_variable() const { return !variable_.empty(); }

 private:
  class Parser;

  c10::IValue constant_;
  std::string variable_;
  Arithmetic function_ = nullptr;
  std::vector<Expression> operands_;
  /// Whether its first operand says which of the other two is evaluated.
  bool is_choice_ = false;
  int height_ = 0;
};

}  // namespace muster::core::graph
