#include "apps/models/gpt2.h"

#include <torch/nn/init.h>
#include <torch/nn/modules/container/modulelist.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/normalization.h>

#include <cmath>

namespace muster::models {
namespace {

namespace nn = torch::nn;
using torch::Tensor;

// Class names are those of Transformers, so that FSDP settings written for it work here too.

/// A linear layer whose weight is [inputs, outputs].
class Conv1D : public nn::Module {
 public:
  Conv1D(std::int64_t inputs, std::int64_t outputs, double deviation)
      : weight_(
            register_parameter("weight", torch::empty({inputs, outputs}).normal_(0, deviation))),
        bias_(register_parameter("bias", torch::zeros({outputs}))) {}

  Tensor forward(const Tensor& x) const {
    return torch::addmm(bias_, x.flatten(0, 1), weight_).view({x.size(0), x.size(1), -1});
  }

 private:
  Tensor weight_;
  Tensor bias_;
};

/// Smaller for the layers that write to the residual stream, whose sum grows with depth.
double residual_deviation(const Gpt2Config& config) {
  return config.initializer_range / std::sqrt(2.0 * static_cast<double>(config.n_layer));
}

nn::LayerNorm make_norm(const Gpt2Config& config) {
  return nn::LayerNorm(nn::LayerNormOptions({config.n_embd}).eps(config.layer_norm_epsilon));
}

nn::Embedding make_embedding(std::int64_t rows, const Gpt2Config& config) {
  return nn::Embedding(
      nn::EmbeddingOptions(rows, config.n_embd)
          ._weight(torch::empty({rows, config.n_embd}).normal_(0, config.initializer_range)));
}

class GPT2Attention : public nn::Module {
 public:
  GPT2Attention(const Gpt2Config& config, std::int64_t layer)
      : config_(config),
        c_attn_(register_module("c_attn", std::make_shared<Conv1D>(config.n_embd, 3 * config.n_embd,
                                                                   config.initializer_range))),
        c_proj_(register_module("c_proj", std::make_shared<Conv1D>(config.n_embd, config.n_embd,
                                                                   residual_deviation(config)))) {
    const std::int64_t head_width = config.n_embd / config.n_head;
    if (config.scale_attn_weights) scale_ /= std::sqrt(static_cast<double>(head_width));
    if (config.scale_attn_by_inverse_layer_idx) scale_ /= static_cast<double>(layer + 1);
  }

  Tensor forward(const Tensor& x) const {
    std::vector<Tensor> qkv = c_attn_->forward(x).split(config_.n_embd, 2);
    for (Tensor& part : qkv) part = part.unflatten(2, {config_.n_head, -1}).transpose(1, 2);
    const Tensor mixed = torch::scaled_dot_product_attention(
        qkv[0], qkv[1], qkv[2], {}, is_training() ? config_.attn_pdrop : 0.0, /*is_causal=*/true,
        scale_);
    return torch::dropout(c_proj_->forward(mixed.transpose(1, 2).flatten(2)), config_.resid_pdrop,
                          is_training());
  }

 private:
  Gpt2Config config_;
  std::shared_ptr<Conv1D> c_attn_;
  std::shared_ptr<Conv1D> c_proj_;
  double scale_ = 1;
};

class GPT2MLP : public nn::Module {
 public:
  explicit GPT2MLP(const Gpt2Config& config) : config_(config) {
    const std::int64_t inner = config.n_inner > 0 ? config.n_inner : 4 * config.n_embd;
    c_fc_ = register_module(
        "c_fc", std::make_shared<Conv1D>(config.n_embd, inner, config.initializer_range));
    c_proj_ = register_module(
        "c_proj", std::make_shared<Conv1D>(inner, config.n_embd, residual_deviation(config)));
  }

  Tensor forward(const Tensor& x) const {
    return torch::dropout(c_proj_->forward(activate(c_fc_->forward(x))), config_.resid_pdrop,
                          is_training());
  }

 private:
  Tensor activate(const Tensor& x) const {
    if (config_.activation == Activation::kRelu) return torch::relu(x);
    if (config_.activation == Activation::kSilu) return torch::silu(x);
    return torch::gelu(x, config_.activation == Activation::kGeluTanh ? "tanh" : "none");
  }

  Gpt2Config config_;
  std::shared_ptr<Conv1D> c_fc_;
  std::shared_ptr<Conv1D> c_proj_;
};

class GPT2Block : public nn::Module {
 public:
  GPT2Block(const Gpt2Config& config, std::int64_t layer)
      : ln_1_(register_module("ln_1", make_norm(config))),
        attn_(register_module("attn", std::make_shared<GPT2Attention>(config, layer))),
        ln_2_(register_module("ln_2", make_norm(config))),
        mlp_(register_module("mlp", std::make_shared<GPT2MLP>(config))) {}

  Tensor forward(const Tensor& x) {
    const Tensor attended = x + attn_->forward(ln_1_(x));
    return attended + mlp_->forward(ln_2_(attended));
  }

 private:
  nn::LayerNorm ln_1_;
  std::shared_ptr<GPT2Attention> attn_;
  nn::LayerNorm ln_2_;
  std::shared_ptr<GPT2MLP> mlp_;
};

}  // namespace

class Gpt2Impl::GPT2Model : public nn::Module {
 public:
  explicit GPT2Model(const Gpt2Config& config)
      : dropout_(config.embd_pdrop),
        wte_(register_module("wte", make_embedding(config.vocab_size, config))),
        wpe_(register_module("wpe", make_embedding(config.n_positions, config))),
        h_(register_module("h", nn::ModuleList())),
        ln_f_(register_module("ln_f", make_norm(config))) {
    for (std::int64_t layer = 0; layer < config.n_layer; ++layer) {
      h_->push_back(std::make_shared<GPT2Block>(config, layer));
    }
  }

  const Tensor& token_embedding() const { return wte_->weight; }

  Tensor forward(const Tensor& ids, const BlockCaller& call) {
    Tensor x = wte_(ids);
    x = torch::dropout(x + wpe_(torch::arange(ids.size(1), ids.options())), dropout_,
                       is_training());
    for (const auto& block : *h_) {
      x = call([block](const Tensor& input) { return block->as<GPT2Block>()->forward(input); }, x);
    }
    return ln_f_(x);
  }

 private:
  double dropout_;
  nn::Embedding wte_;
  nn::Embedding wpe_;
  nn::ModuleList h_;
  nn::LayerNorm ln_f_;
};

Gpt2Impl::Gpt2Impl(const Gpt2Config& config)
    : transformer_(register_module("transformer", std::make_shared<GPT2Model>(config))),
      head_(config.tie_word_embeddings ? transformer_->token_embedding()
                                       : make_embedding(config.vocab_size, config)->weight) {
  register_module("lm_head", std::make_shared<nn::Module>("Head"))
      ->register_parameter("weight", head_);
}

Tensor Gpt2Impl::forward(const Tensor& ids) {
  return torch::linear(transformer_->forward(ids, call_block_), head_);
}

Tensor next_token_loss_sum(const Tensor& logits, const Tensor& labels) {
  // Shifting the labels instead of the logits saves a copy of the largest tensor of the step.
  const Tensor next = torch::constant_pad_nd(labels.slice(1, 1), {0, 1}, kIgnoredLabel);
  return torch::cross_entropy_loss(logits.flatten(0, 1), next.flatten(), {}, at::Reduction::Sum,
                                   kIgnoredLabel);
}

Tensor count_labels(const Tensor& labels) { return labels.slice(1, 1).ne(kIgnoredLabel).sum(); }

}  // namespace muster::models
