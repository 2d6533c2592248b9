#pragma once

#include <ATen/core/Tensor.h>
#include <muster/quantize.h>

#include <string>
#include <vector>

namespace muster::core {

/// LibTorch packs int4 in blocks of rows. For each column a block has a run of bytes, whose halves
/// hold its rows in an order that depends on the processor.
struct Interleaving {
  /// For each row of a block, its place among the lower halves and then the upper ones.
  std::vector<std::int64_t> places;

  static const Interleaving& of_this_processor();
  /// For one that comes from a file.
  bool is_valid() const;
  bool operator==(const Interleaving&) const = default;
};

/// How a quantised matrix lies in one tensor of bytes, which is what is sharded and offloaded. It
/// starts with a checksum of the values that it was made from. Scales follow, and then the whole
/// numbers as LibTorch's CPU kernels take them. For int4, that depends on the processor.
/// Checkpoints hold these bytes, so the layout is part of their format.
///
/// Before int4's groups are fitted, each input is scaled to the same mean square. The inputs that
/// matter most tend to have the smallest weights, which would otherwise be lost among the others.
struct Packing {
  Quantization type = Quantization::kInt8;
  std::int64_t outputs = 0;
  std::int64_t inputs = 0;
  /// Whether the weight is [inputs, outputs].
  bool is_transposed = false;

  std::int64_t bytes() const;
  /// All that ranks must agree on.
  std::string describe() const;

  /// On the CPU. `name` is for the error if a value is not finite.
  at::Tensor pack(const at::Tensor& weight, const std::string& name) const;
  /// Rewrites int4 that was packed in that order for this processor. It is on the CPU.
  void adopt(const at::Tensor& packed, const Interleaving& order) const;
  /// The weight again, on the device of `packed`.
  at::Tensor expand(const at::Tensor& packed, at::ScalarType dtype) const;
  /// [rows, inputs] to [rows, outputs], on the CPU. The kernels take and give bfloat16, and add in
  /// float32.
  at::Tensor multiply(const at::Tensor& input, const at::Tensor& packed) const;

  /// Of a packed tensor, or of a part that starts where it does.
  static at::Tensor checksum_in(const at::Tensor& packed);
};

/// The sum of the elements' bits, to which each rank can add those that it has.
at::Tensor sum_of_bits(const at::Tensor& values);

}  // namespace muster::core
