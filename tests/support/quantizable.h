#pragma once

#include <torch/torch.h>

namespace muster::test {

/// No size is a multiple of what the kernels take.
struct Quantizable : torch::nn::Module {
  static constexpr std::int64_t kSide = 120;

  torch::nn::ModuleList layers = register_module("layers", torch::nn::ModuleList());
  torch::nn::Linear lm_head = register_module("lm_head", torch::nn::Linear(kSide, 70));

  Quantizable() {
    for (int i = 0; i < 3; ++i) layers->push_back(torch::nn::Linear(kSide, kSide));
  }
  torch::nn::LinearImpl& layer(std::size_t index) {
    return layers->at<torch::nn::LinearImpl>(index);
  }
  torch::Tensor forward(torch::Tensor x) {
    for (std::size_t i = 0; i < layers->size(); ++i) x = x + layer(i).forward(x).tanh();
    return lm_head(x);
  }
  static torch::Tensor rows(std::uint64_t seed) {
    return torch::randn({5, kSide}, at::detail::createCPUGenerator(seed));
  }
};

}  // namespace muster::test
