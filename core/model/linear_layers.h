#pragma once

#include <torch/nn/module.h>

#include <memory>
#include <string>
#include <vector>

namespace muster::core {

/// A module with a matrix for its weight, which is no embedding.
struct LinearLayer {
  std::shared_ptr<torch::nn::Module> module;
  at::Tensor weight;
  bool is_transposed = false;
  /// Whether it is a language model's.
  bool is_head = false;
  /// Whether another module has its weight too.
  bool is_tied = false;

  std::int64_t inputs() const { return weight.size(is_transposed ? 0 : 1); }
  std::int64_t outputs() const { return weight.size(is_transposed ? 1 : 0); }
};

using LinearLayers = std::vector<std::pair<std::string, LinearLayer>>;

/// Those below the root, by their paths.
LinearLayers linear_layers(const torch::nn::Module& model);

}  // namespace muster::core
