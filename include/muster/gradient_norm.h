#pragma once

#include <ATen/core/Tensor.h>

#include <utility>
#include <version>

#ifdef __cpp_lib_format
#include <format>
#endif

namespace muster {

/// A norm that a GPU may not have computed yet. Use it as a `double`: the host waits for the GPU
/// only then.
class GradientNorm {
 public:
  /// From a tensor of one number.
  explicit GradientNorm(at::Tensor value) : value_(std::move(value)) {}

  /// Waits for the value.
  operator double() const { return value_.item<double>(); }
  /// The value as a float64 scalar, with no wait. It may be on the CPU.
  const at::Tensor& tensor() const { return value_; }

  /// For the fmt library.
  friend double format_as(const GradientNorm& norm) { return norm; }

 private:
  at::Tensor value_;
};

}  // namespace muster

#ifdef __cpp_lib_format
/// For `std::format`.
template <>
struct std::formatter<muster::GradientNorm> : std::formatter<double> {};
#endif
