#pragma once

#include <muster/layers.h>

namespace muster::detail {

/// The last layer of `layers_of`. Its loss is a function that can be called again, so a pipeline
/// can try whether the loss of two micro-batches together is what it makes of theirs.
struct SequentialLoss {
  void operator()(TensorMap& values);
  /// Throws if the samples that were taken say otherwise, and forgets them.
  void require_divisible(const Layers& layers);

  std::function<at::Tensor(const at::Tensor& output, const at::Tensor& target)> loss;
  /// While it is set, the values of the first two micro-batches that have a loss are kept.
  bool takes_samples = false;
  std::vector<TensorMap> samples{};
};

}  // namespace muster::detail
