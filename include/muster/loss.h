#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace muster {

/// What becomes of the labels' losses.
enum class LossReduction : std::uint8_t {
  kMean,  ///< Over the labels that count. If none does, it is NaN and its gradients are zero.
  kSum,
  kNone,  ///< A loss for each label, which is 0 for an ignored one.
};

struct LinearCrossEntropyOptions {
  /// The linear layer's, of [classes]. Undefined: it has none.
  at::Tensor bias{};
  /// A label that does not count.
  std::int64_t ignore_index = -100;
  /// The share, from 0 to 1, of each label's probability that is spread over all classes.
  double label_smoothing = 0;
  LossReduction reduction = LossReduction::kMean;
};

/// The cross-entropy of `linear(input, weight, bias)` against `labels`, computed for a few rows at
/// a time so that the logits are never held whole.
///
/// `input` is [..., width], `weight` is [classes, width], and `labels` is [...], of int64. Products
/// follow autocast; the softmax and the result are float32, or float64 for such inputs. There is no
/// second derivative.
///
/// Under FSDP it is collective, as any use of the weight is.
at::Tensor linear_cross_entropy(const at::Tensor& input, const at::Tensor& weight,
                                const at::Tensor& labels,
                                const LinearCrossEntropyOptions& options = {});

}  // namespace muster
