#pragma once

#include <torch/nn/module.h>

#include <memory>
#include <nlohmann/json_fwd.hpp>

namespace muster::models {

class ImageClassifier : public torch::nn::Module {
 public:
  virtual std::int64_t channels() const = 0;
  /// Pixels [rows, channels, height, width] to logits [rows, labels].
  virtual torch::Tensor forward(const torch::Tensor& pixels) = 0;
};

/// Transformers' `ResNetForImageClassification`, from its config. Throws `std::invalid_argument`,
/// naming the key, for what it cannot honour.
std::shared_ptr<ImageClassifier> make_resnet(const nlohmann::json& config);

}  // namespace muster::models
