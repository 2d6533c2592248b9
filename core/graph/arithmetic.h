#pragma once

#include <ATen/core/ivalue.h>

#include <span>
#include <string_view>

// Python's arithmetic on ints, floats and bools, with which a graph computes its sizes.
namespace muster::core::graph {

/// Throws for operands of another kind, and for a result that 64 bits do not hold.
using Arithmetic = c10::IValue (*)(std::span<const c10::IValue> operands);

/// By its name in Python's `operator` or `math`, in `torch`, or in SymPy, with or without the
/// module's. Null if there is none that takes so many operands.
Arithmetic find_arithmetic(std::string_view name, std::size_t operands);

/// As Python's `if` takes it. A tensor must have one element.
bool is_true(const c10::IValue& value);

}  // namespace muster::core::graph
