#pragma once

#include <muster/loss.h>
#include <torch/torch.h>

namespace muster::test {

/// What `linear_cross_entropy` stands for, in plain LibTorch and as Transformers computes it.
inline torch::Tensor plain_loss(const torch::Tensor& input, const torch::Tensor& weight,
                                const torch::Tensor& labels,
                                const LinearCrossEntropyOptions& options = {}) {
  constexpr std::array kReductions = {at::Reduction::Mean, at::Reduction::Sum, at::Reduction::None};
  const torch::Tensor logits = torch::linear(input, weight, options.bias);
  const torch::Tensor loss = torch::cross_entropy_loss(
      logits.to(at::promoteTypes(logits.scalar_type(), torch::kFloat)).view({-1, weight.size(0)}),
      labels.flatten(), {}, kReductions.at(static_cast<std::size_t>(options.reduction)),
      options.ignore_index, options.label_smoothing);
  return options.reduction == LossReduction::kNone ? loss.view(labels.sizes()) : loss;
}

}  // namespace muster::test
