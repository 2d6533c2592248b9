#pragma once

#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>

#include <memory>
#include <optional>
#include <string>

#include "models/config_reader.h"

// Parts that several models have. Here and in the models, classes and modules have the names that
// Transformers gives them, so that FSDP settings and device maps written for it work too.
namespace muster::models {

/// Makes a child, and registers it with its parent.
template <typename Child, typename... Arguments>
std::shared_ptr<Child> add_child(torch::nn::Module& parent, const char* name,
                                 Arguments&&... arguments) {
  return parent.register_module(name,
                                std::make_shared<Child>(std::forward<Arguments>(arguments)...));
}

torch::Tensor normal_weight(std::int64_t rows, std::int64_t columns, double deviation);
torch::nn::Linear make_linear(std::int64_t inputs, std::int64_t outputs, double deviation,
                              bool has_bias = false);
/// It shares `weight`. The row of `padding` gets no gradient.
torch::nn::Embedding make_embedding(const torch::Tensor& weight,
                                    std::optional<std::int64_t> padding = {});

/// Holds the last linear layer's weight, which an embedding may have too.
class Head : public torch::nn::Module {
 public:
  explicit Head(const torch::Tensor& weight);
  const torch::Tensor& weight() const { return weight_; }

 private:
  torch::Tensor weight_;
};

class ActivationFunction : public torch::nn::Module {
 public:
  explicit ActivationFunction(Activation kind) : kind_(kind) {}
  torch::Tensor forward(const torch::Tensor& x) const;

 private:
  Activation kind_;
};

/// Divides by the root of the mean square, which it takes in float32.
class RmsNorm : public torch::nn::Module {
 public:
  RmsNorm(std::string class_name, std::int64_t width, double epsilon, double initial = 1);
  torch::Tensor forward(const torch::Tensor& x) const;

 private:
  torch::Tensor weight_;
  double epsilon_;
};

}  // namespace muster::models
