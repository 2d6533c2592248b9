#include "models/layers.h"

#include <torch/nn/init.h>

namespace muster::models {

namespace nn = torch::nn;
using torch::Tensor;

Tensor normal_weight(std::int64_t rows, std::int64_t columns, double deviation) {
  return torch::empty({rows, columns}).normal_(0, deviation);
}

nn::Linear make_linear(std::int64_t inputs, std::int64_t outputs, double deviation, bool has_bias) {
  nn::Linear linear(nn::LinearOptions(inputs, outputs).bias(has_bias));
  nn::init::normal_(linear->weight, 0, deviation);
  if (has_bias) nn::init::zeros_(linear->bias);
  return linear;
}

nn::Embedding make_embedding(const Tensor& weight, std::optional<std::int64_t> padding) {
  // NOLINTNEXTLINE(modernize-return-braced-init-list): the type says what is made.
  return nn::Embedding(
      nn::EmbeddingOptions(weight.size(0), weight.size(1)).padding_idx(padding)._weight(weight));
}

Head::Head(const Tensor& weight)
    : Module("Linear"), weight_(register_parameter("weight", weight)) {}

Tensor ActivationFunction::forward(const Tensor& x) const {
  if (kind_ == Activation::kRelu) return torch::relu(x);
  if (kind_ == Activation::kSilu) return torch::silu(x);
  return torch::gelu(x, kind_ == Activation::kGeluTanh ? "tanh" : "none");
}

RmsNorm::RmsNorm(std::string class_name, std::int64_t width, double epsilon, double initial)
    : Module(std::move(class_name)),
      weight_(register_parameter("weight", torch::full({width}, initial))),
      epsilon_(epsilon) {}

Tensor RmsNorm::forward(const Tensor& x) const {
  const Tensor wide = x.to(torch::kFloat);
  const Tensor normal = wide * torch::rsqrt(wide.pow(2).mean(-1, /*keepdim=*/true) + epsilon_);
  return weight_ * normal.to(x.scalar_type());
}

}  // namespace muster::models
