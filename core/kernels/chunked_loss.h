#pragma once

#include <ATen/core/Tensor.h>

#include <array>

// The arithmetic of `linear_cross_entropy`, which knows nothing of autograd or autocast.
namespace muster::core {

struct ChunkedLoss {
  /// [rows, width], [classes, width], and [classes] or undefined.
  at::Tensor input;
  at::Tensor weight;
  at::Tensor bias;
  /// [rows]
  at::Tensor labels;
  std::int64_t ignore_index;
  double label_smoothing;
  /// That of the products.
  at::ScalarType dtype;
  /// Whether the weight's gradient may come as its `factors_of_weight`, where those are smaller.
  bool may_leave_product = false;

  /// For the input, the weight and the bias.
  using Wanted = std::array<bool, 3>;
  struct Result {
    /// [rows]
    at::Tensor losses;
    /// Undefined where they were not wanted.
    std::array<at::Tensor, 3> gradients;
    /// If they are defined, their product takes the place of the weight's gradient.
    std::array<at::Tensor, 2> factors_of_weight;
  };

  /// That of the losses, and of sums over the chunks.
  at::ScalarType sum_type() const { return at::promoteTypes(dtype, at::kFloat); }
  /// The gradients are those of the sum of the losses, each times its row's factor. `factors` is
  /// [rows] or one number.
  Result run(const at::Tensor& factors, Wanted wanted) const;
};

}  // namespace muster::core
