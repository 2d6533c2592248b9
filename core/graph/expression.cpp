#include "core/graph/expression.h"

#include <c10/util/ScopeExit.h>

#include <array>
#include <cctype>
#include <charconv>
#include <limits>

#include "base/fail.h"

namespace muster::core::graph {
namespace {

struct Infix {
  std::string_view sign;
  std::string_view function;
  int precedence;
};

constexpr int kNegation = 3;
constexpr int kComparison = 4;
constexpr int kSign = 10;
/// Python's. A sign stands before those that are a prefix of it.
constexpr std::array kInfixes = {Infix{"or ", "", 1},
                                 Infix{"and ", "", 2},
                                 Infix{"<<", "lshift", 7},
                                 Infix{">>", "rshift", 7},
                                 Infix{"==", "eq", kComparison},
                                 Infix{"!=", "ne", kComparison},
                                 Infix{"<=", "le", kComparison},
                                 Infix{">=", "ge", kComparison},
                                 Infix{"<", "lt", kComparison},
                                 Infix{">", "gt", kComparison},
                                 Infix{"|", "or_", 5},
                                 Infix{"&", "and_", 6},
                                 Infix{"+", "add", 8},
                                 Infix{"-", "sub", 8},
                                 Infix{"**", "pow", kSign + 1},
                                 Infix{"*", "mul", 9},
                                 Infix{"//", "floordiv", 9},
                                 Infix{"/", "truediv", 9},
                                 Infix{"%", "mod", 9}};

bool is_in_name(char letter) {
  return std::isalnum(static_cast<unsigned char>(letter)) != 0 || letter == '_' || letter == '.';
}

}  // namespace

class Expression::Parser {
 public:
  explicit Parser(std::string_view text) : text_(text), rest_(text) {}

  Expression whole() {
    if (text_.size() > kMaxLength) refuse(fmt::format("it is over {} bytes long", kMaxLength));
    Expression result = conditional();
    if (!rest_.empty()) refuse("it goes on after its end");
    return result;
  }

 private:
  [[noreturn]] void refuse(std::string_view cause) const {
    fail("cannot read the expression \"{:.200}\": {}", text_, cause);
  }

  bool take(std::string_view sign) {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \n"), rest_.size()));
    if (!rest_.starts_with(sign)) return false;
    rest_.remove_prefix(sign.size());
    return true;
  }

  void expect(std::string_view sign) {
    if (!take(sign)) refuse(fmt::format("it lacks a '{}'", sign));
  }

  /// Takes that too.
  std::string_view until(char end) {
    const std::string_view before = rest_.substr(0, rest_.find(end));
    rest_.remove_prefix(before.size());
    expect({&end, 1});
    return before;
  }

  std::string_view name() {
    const std::string_view found(rest_.begin(), std::ranges::find_if_not(rest_, is_in_name));
    rest_.remove_prefix(found.size());
    return found;
  }

  Expression call(std::string_view function, std::vector<Expression> operands) const {
    Expression result;
    result.function_ = find_arithmetic(function, operands.size());
    if (result.function_ == nullptr) refuse(fmt::format("'{:.60}' is not known", function));
    result.height_ = std::ranges::max_element(operands, {}, &Expression::height_)->height_ + 1;
    if (result.height_ > kMaxDepth) {
      refuse(fmt::format("it is nested more than {} deep", kMaxDepth));
    }
    result.operands_ = std::move(operands);
    return result;
  }

  template <typename... Operands>
  Expression apply(std::string_view function, Operands... operands) const {
    std::vector<Expression> all;
    (all.push_back(std::move(operands)), ...);
    return call(function, std::move(all));
  }

  Expression choice(Expression condition, Expression first, Expression second) const {
    Expression result = apply("sym_ite", std::move(condition), std::move(first), std::move(second));
    result.is_choice_ = true;
    return result;
  }

  Expression conditional() {
    Expression result = infix(0);
    if (!take("if ")) return result;
    Expression condition = infix(0);
    expect("else ");
    return choice(std::move(condition), std::move(result), infix(0));
  }

  Expression infix(int lowest) {
    const auto leave = c10::make_scope_exit([this] { --depth_; });
    if (++depth_ > kMaxDepth) refuse(fmt::format("it is nested more than {} deep", kMaxDepth));
    Expression left = operand();
    // In `a < b < c`, Python compares `c` with `b`.
    bool has_compared = false;
    while (take("")) {
      const auto found = std::ranges::find_if(
          kInfixes, [&](const Infix& one) { return rest_.starts_with(one.sign); });
      if (found == kInfixes.end() || found->precedence < lowest) break;
      expect(found->sign);
      Expression right = infix(found->precedence > kSign ? kSign : found->precedence + 1);
      const bool compares = found->precedence == kComparison;
      if (std::exchange(has_compared, compares) && compares) {
        // Copies of more than that could multiply the tree's size.
        if (left.is_choice_ || left.operands_.back().height_ > 0) refuse("it chains comparisons");
        right = apply(found->function, left.operands_.back(), std::move(right));
        left = choice(std::move(left), std::move(right), constant(false));
      } else if (found->sign == "or ") {
        left = choice(std::move(left), constant(true), std::move(right));
      } else if (found->sign == "and ") {
        left = choice(std::move(left), std::move(right), constant(false));
      } else {
        left = apply(found->function, std::move(left), std::move(right));
      }
    }
    return left;
  }

  Expression operand() {
    if (take("not ")) return apply("sym_not", infix(kNegation));
    if (take("-")) return apply("neg", infix(kSign));
    if (take("(")) {
      Expression inner = conditional();
      expect(")");
      return inner;
    }
    if (!rest_.empty() && std::isdigit(static_cast<unsigned char>(rest_.front())) != 0) {
      return number();
    }
    const auto start = rest_.begin();
    const std::string_view word = name();
    if (word == "True" || word == "False") return constant(word == "True");
    if (word == "inf" || word == "math.inf") {
      return constant(std::numeric_limits<double>::infinity());
    }
    Expression variable;
    if (word == "Symbol") {
      expect("('");
      variable.variable_ = until('\'');
      until(')');
    } else if (word == "L") {
      while (skip_accessor()) variable.variable_.assign(start, rest_.begin());
    } else {
      return call(word, arguments());
    }
    if (!variable.is_variable()) refuse("a variable has no name");
    return variable;
  }

  /// As `['x']`, `.size` or `()`.
  bool skip_accessor() {
    if (rest_.starts_with('[')) return !until(']').empty();
    if (rest_.starts_with('.')) return !name().empty();
    return rest_.starts_with("()") && take("()");
  }

  std::vector<Expression> arguments() {
    std::vector<Expression> all;
    expect("(");
    do {
      all.push_back(conditional());
    } while (take(","));
    expect(")");
    return all;
  }

  Expression number() {
    const char* const start = std::to_address(rest_.begin());
    const char* const end = std::to_address(rest_.end());
    std::int64_t whole = 0;
    double real = 0;
    const auto as_whole = std::from_chars(start, end, whole);
    const auto as_real = std::from_chars(start, end, real);
    if (as_real.ec != std::errc()) refuse("a number is out of range");
    rest_ = {as_real.ptr, end};
    const bool is_whole = as_whole.ec == std::errc() && as_whole.ptr == as_real.ptr;
    return constant(is_whole ? c10::IValue(whole) : c10::IValue(real));
  }

  std::string_view text_;
  std::string_view rest_;
  int depth_ = 0;
};

Expression Expression::parse(std::string_view text) { return Parser(text).whole(); }

Expression Expression::constant(c10::IValue value) {
  Expression result;
  result.constant_ = std::move(value);
  return result;
}

std::optional<c10::IValue> Expression::evaluate(const Variables& variables) const {
  if (is_variable()) {
    const auto found = variables.find(variable_);
    return found != variables.end() ? std::optional(found->second) : std::nullopt;
  }
  if (function_ == nullptr) return constant_;
  if (is_choice_) {
    const std::optional<c10::IValue> condition = operands_[0].evaluate(variables);
    return condition ? operands_[is_true(*condition) ? 1 : 2].evaluate(variables) : std::nullopt;
  }
  std::vector<c10::IValue> values;
  for (const Expression& operand : operands_) {
    std::optional<c10::IValue> value = operand.evaluate(variables);
    if (!value) return std::nullopt;
    values.push_back(std::move(*value));
  }
  return function_(values);
}

std::vector<std::string> Expression::variables() const {
  if (is_variable()) return {variable_};
  std::vector<std::string> all;
  for (const Expression& operand : operands_) {
    std::ranges::move(operand.variables(), std::back_inserter(all));
  }
  return all;
}

}  // namespace muster::core::graph
