#pragma once

#include "tests/ranks/harness.h"

namespace muster::test {

/// Four units, each of two layers that autocast casts and a norm that it leaves in float32.
struct Tower : nn::Module {
  static constexpr std::int64_t kSide = 64;
  static constexpr std::size_t kBlocks = 4;
  /// For `fsdp_min_num_params`: it makes each block a unit.
  static constexpr std::int64_t kUnitParameters = 5000;

  Tensor gain = register_parameter("gain", torch::ones({kSide}));
  Tensor offset = register_buffer("offset", torch::ones({kSide}));
  nn::ModuleList blocks = register_module("blocks", nn::ModuleList());

  Tower() {
    for (std::size_t i = 0; i < kBlocks; ++i) {
      blocks->push_back(nn::Sequential(nn::LayerNorm(nn::LayerNormOptions({kSide})),
                                       nn::Linear(kSide, kSide), nn::Linear(kSide, kSide)));
    }
  }
  nn::SequentialImpl& block(std::size_t index) { return blocks->at<nn::SequentialImpl>(index); }
  Tensor weight(std::size_t index) { return block(index).at<nn::LinearImpl>(1).weight; }
  Tensor norm_weight(std::size_t index) { return block(index).at<nn::LayerNormImpl>(0).weight; }
  Tensor loss(Tensor x) {
    x = (x * gain) + offset;
    for (std::size_t i = 0; i < kBlocks; ++i) x = x + block(i).forward(x);
    return x.square().mean();
  }
  static Tensor input(int rank, int step) {
    const auto seed = (static_cast<std::uint64_t>(step) * 100) + static_cast<std::uint64_t>(rank);
    return torch::randn({5, kSide}, at::detail::createCPUGenerator(seed)).to(device());
  }
};

}  // namespace muster::test
