#include "core/graph/arithmetic.h"

#include <ATen/core/Tensor.h>

#include <cmath>
#include <map>

#include "base/fail.h"

namespace muster::core::graph {
namespace {

using c10::IValue;
using Operands = std::span<const IValue>;
__extension__ using Wide = __int128;

double real_of(const IValue& value) {
  if (!value.isScalar()) fail("a size is computed from a {}, which is no number", value.tagKind());
  return value.toScalar().toDouble();
}

Wide whole_of(const IValue& value) {
  if (!value.isInt() && !value.isBool()) fail("a {} is given for a whole number", value.tagKind());
  return value.toScalar().toLong();
}

bool any_real(Operands operands) { return std::ranges::any_of(operands, &IValue::isDouble); }

IValue narrowed(Wide value) {
  if (value < INT64_MIN || value > INT64_MAX) fail("the arithmetic on sizes overflows 64 bits");
  return static_cast<std::int64_t>(value);
}

IValue rounded(double value) {
  constexpr double kPastInt64 = 0x1p63;
  if (std::isnan(value) || std::abs(value) >= kPastInt64) fail("{} is no size", value);
  return static_cast<std::int64_t>(value);
}

/// From the left, in whole numbers unless an operand is real.
template <typename Combine>
IValue fold(Operands operands) {
  IValue result = operands.front();
  for (const IValue& next : operands.subspan(1)) {
    result = result.isDouble() || next.isDouble()
                 ? IValue(Combine()(real_of(result), real_of(next)))
                 : narrowed(Combine()(whole_of(result), whole_of(next)));
  }
  return result;
}

template <typename Compare>
IValue compare(Operands x) {
  return any_real(x) ? Compare()(real_of(x[0]), real_of(x[1]))
                     : Compare()(whole_of(x[0]), whole_of(x[1]));
}

template <typename Combine>
IValue bitwise(Operands x) {
  const Wide result = Combine()(whole_of(x[0]), whole_of(x[1]));
  return std::ranges::all_of(x, &IValue::isBool) ? IValue(result != 0) : narrowed(result);
}

template <typename Number>
Number divisor(Number value) {
  if (value == 0) fail("the arithmetic on sizes divides by zero");
  return value;
}

struct FloorDivide {
  double operator()(double a, double b) const { return std::floor(a / divisor(b)); }
  Wide operator()(Wide a, Wide b) const {
    const Wide quotient = a / divisor(b);
    return a % b != 0 && (a < 0) != (b < 0) ? quotient - 1 : quotient;
  }
};

struct Remainder {
  auto operator()(auto a, auto b) const { return a - (FloorDivide()(a, b) * b); }
};

struct Larger {
  auto operator()(auto a, auto b) const { return a < b ? b : a; }
};

struct Smaller {
  auto operator()(auto a, auto b) const { return b < a ? b : a; }
};

IValue power(Operands x) {
  if (any_real(x) || whole_of(x[1]) < 0) return std::pow(real_of(x[0]), real_of(x[1]));
  // Past that, only the powers of -1, 0 and 1 fit, and they repeat.
  constexpr Wide kEnough = 64;
  const Wide exponent = std::min(whole_of(x[1]), kEnough + (whole_of(x[1]) % 2));
  IValue result = 1;
  for (Wide i = 0; i < exponent; ++i) result = narrowed(whole_of(result) * whole_of(x[0]));
  return result;
}

Wide power_of_two(const IValue& exponent) {
  return whole_of(power(std::array{IValue(2), exponent}));
}

struct Entry {
  std::initializer_list<std::string_view> names;
  /// 0: one or more.
  std::size_t operands;
  Arithmetic function;
};

std::map<std::string_view, std::pair<std::size_t, Arithmetic>> by_name(
    std::initializer_list<Entry> entries) {
  std::map<std::string_view, std::pair<std::size_t, Arithmetic>> table;
  for (const Entry& entry : entries) {
    for (const std::string_view name : entry.names) table[name] = {entry.operands, entry.function};
  }
  return table;
}

}  // namespace

bool is_true(const IValue& value) {
  return value.isTensor() ? value.toTensor().is_nonzero() : real_of(value) != 0;
}

Arithmetic find_arithmetic(std::string_view name, std::size_t operands) {
  static const auto table = by_name(
      {{{"add", "Add"}, 0, fold<std::plus<>>},
       {{"sub"}, 2, fold<std::minus<>>},
       {{"mul", "Mul"}, 0, fold<std::multiplies<>>},
       {{"floordiv", "FloorDiv", "CleanDiv"}, 2, fold<FloorDivide>},
       {{"mod", "Mod", "PythonMod"}, 2, fold<Remainder>},
       {{"sym_max", "max", "Max"}, 0, fold<Larger>},
       {{"sym_min", "min", "Min"}, 0, fold<Smaller>},
       {{"pow", "Pow", "PowByNatural", "FloatPow"}, 2, power},
       {{"truediv", "IntTrueDiv", "FloatTrueDiv"},
        2,
        [](Operands x) -> IValue { return real_of(x[0]) / divisor(real_of(x[1])); }},
       {{"eq"}, 2, compare<std::equal_to<>>},
       {{"ne"}, 2, compare<std::not_equal_to<>>},
       {{"lt"}, 2, compare<std::less<>>},
       {{"le"}, 2, compare<std::less_equal<>>},
       {{"gt"}, 2, compare<std::greater<>>},
       {{"ge"}, 2, compare<std::greater_equal<>>},
       {{"and_"}, 2, bitwise<std::bit_and<>>},
       {{"or_"}, 2, bitwise<std::bit_or<>>},
       {{"lshift"}, 2, [](Operands x) { return narrowed(whole_of(x[0]) * power_of_two(x[1])); }},
       {{"rshift"},
        2,
        [](Operands x) { return narrowed(FloorDivide()(whole_of(x[0]), power_of_two(x[1]))); }},
       {{"neg"}, 1, [](Operands x) { return fold<std::minus<>>(std::array{IValue(0), x[0]}); }},
       {{"abs"},
        1,
        [](Operands x) {
          return real_of(x[0]) < 0 ? fold<std::minus<>>(std::array{IValue(0), x[0]}) : x[0];
        }},
       {{"pos", "Integer"}, 1, [](Operands x) { return x[0]; }},
       {{"sym_not"}, 1, [](Operands x) -> IValue { return !is_true(x[0]); }},
       {{"sym_ite"}, 3, [](Operands x) { return is_true(x[0]) ? x[1] : x[2]; }},
       {{"sym_float", "float", "ToFloat"}, 1, [](Operands x) -> IValue { return real_of(x[0]); }},
       {{"sym_sqrt", "_sym_sqrt", "sqrt"},
        1,
        [](Operands x) -> IValue { return std::sqrt(real_of(x[0])); }},
       {{"sym_int", "int", "trunc", "TruncToInt"},
        1,
        [](Operands x) { return rounded(real_of(x[0])); }},
       {{"floor", "FloorToInt"}, 1, [](Operands x) { return rounded(std::floor(real_of(x[0]))); }},
       {{"ceil", "CeilToInt"}, 1, [](Operands x) { return rounded(std::ceil(real_of(x[0]))); }},
       {{"round"}, 1, [](Operands x) { return rounded(std::nearbyint(real_of(x[0]))); }}});
  const auto found = table.find(name.substr(name.rfind('.') + 1));
  if (found == table.end() || operands == 0) return nullptr;
  const auto [wanted, function] = found->second;
  return wanted == 0 || wanted == operands ? function : nullptr;
}

}  // namespace muster::core::graph
