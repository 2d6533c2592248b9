#include "models/gpt2.h"

#include <torch/nn/modules/container/modulelist.h>
#include <torch/nn/modules/dropout.h>
#include <torch/nn/modules/normalization.h>

#include <cmath>

#include "models/attention.h"
#include "models/layers.h"

namespace muster::models {

namespace nn = torch::nn;
using torch::Tensor;

namespace {

/// A linear layer whose weight is [inputs, outputs].
class Conv1D : public nn::Module {
 public:
  Conv1D(std::int64_t inputs, std::int64_t outputs, double deviation)
      : weight_(register_parameter("weight", normal_weight(inputs, outputs, deviation))),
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

Tensor make_table(std::int64_t rows, const Gpt2Config& config) {
  return normal_weight(rows, config.n_embd, config.initializer_range);
}

class GPT2Attention : public nn::Module {
 public:
  GPT2Attention(const Gpt2Config& config, std::int64_t layer)
      : heads_(config.n_head),
        c_attn_(add_child<Conv1D>(*this, "c_attn", config.n_embd, 3 * config.n_embd,
                                  config.initializer_range)),
        c_proj_(add_child<Conv1D>(*this, "c_proj", config.n_embd, config.n_embd,
                                  residual_deviation(config))),
        attn_dropout_(register_module("attn_dropout", nn::Dropout(config.attn_pdrop))),
        resid_dropout_(register_module("resid_dropout", nn::Dropout(config.resid_pdrop))) {
    const std::int64_t head_width = config.n_embd / config.n_head;
    if (config.scale_attn_weights) scale_ /= std::sqrt(static_cast<double>(head_width));
    if (config.scale_attn_by_inverse_layer_idx) scale_ /= static_cast<double>(layer + 1);
  }

  Tensor forward(const Tensor& x, const CausalMask& mask, LayerCache* cache) {
    const std::vector<Tensor> qkv = c_attn_->forward(x).split(x.size(2), 2);
    KeysAndValues seen{split_heads(qkv[1], heads_), split_heads(qkv[2], heads_)};
    if (cache != nullptr) seen = cache->extend(seen);
    const double dropout = is_training() ? attn_dropout_->options.p() : 0.0;
    return resid_dropout_(
        c_proj_->forward(mask.attend(split_heads(qkv[0], heads_), seen, scale_, dropout)));
  }

 private:
  std::int64_t heads_;
  std::shared_ptr<Conv1D> c_attn_;
  std::shared_ptr<Conv1D> c_proj_;
  nn::Dropout attn_dropout_;
  nn::Dropout resid_dropout_;
  double scale_ = 1;
};

class GPT2MLP : public nn::Module {
 public:
  GPT2MLP(const Gpt2Config& config, std::int64_t inner)
      : c_fc_(add_child<Conv1D>(*this, "c_fc", config.n_embd, inner, config.initializer_range)),
        c_proj_(
            add_child<Conv1D>(*this, "c_proj", inner, config.n_embd, residual_deviation(config))),
        act_(add_child<ActivationFunction>(*this, "act", config.activation)),
        dropout_(register_module("dropout", nn::Dropout(config.resid_pdrop))) {}

  Tensor forward(const Tensor& x) {
    return dropout_(c_proj_->forward(act_->forward(c_fc_->forward(x))));
  }

 private:
  std::shared_ptr<Conv1D> c_fc_;
  std::shared_ptr<Conv1D> c_proj_;
  std::shared_ptr<ActivationFunction> act_;
  nn::Dropout dropout_;
};

class GPT2Block : public nn::Module {
 public:
  GPT2Block(const Gpt2Config& config, std::int64_t layer)
      : ln_1_(register_module("ln_1", make_norm(config))),
        attn_(add_child<GPT2Attention>(*this, "attn", config, layer)),
        ln_2_(register_module("ln_2", make_norm(config))),
        mlp_(add_child<GPT2MLP>(*this, "mlp", config,
                                config.n_inner > 0 ? config.n_inner : 4 * config.n_embd)) {}

  Tensor forward(const Tensor& x, const CausalMask& mask, LayerCache* cache) {
    const Tensor attended = x + attn_->forward(ln_1_(x), mask, cache);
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
      : wte_(register_module("wte", make_embedding(make_table(config.vocab_size, config)))),
        wpe_(register_module("wpe", make_embedding(make_table(config.n_positions, config)))),
        drop_(register_module("drop", nn::Dropout(config.embd_pdrop))),
        h_(register_module("h", nn::ModuleList())),
        ln_f_(register_module("ln_f", make_norm(config))) {
    for (std::int64_t layer = 0; layer < config.n_layer; ++layer) {
      h_->push_back(std::make_shared<GPT2Block>(config, layer));
    }
  }

  const Tensor& token_embedding() const { return wte_->weight; }

  Tensor forward(const DecoderInput& input, const BlockCaller& call) {
    const CausalMask mask(input);
    Tensor x = embed(input);
    for (std::size_t layer = 0; layer < h_->size(); ++layer) {
      x = run_block(layer, x, mask, input, call);
    }
    return ln_f_(x);
  }

  /// `call` must outlive them.
  std::vector<ModelLayer> layers(const BlockCaller& call, const std::shared_ptr<Module>& head) {
    std::vector<ModelLayer> list = {
        {"transformer.wte", {wte_.ptr(), wpe_.ptr()}, [this](const auto& input, auto& values) {
           values["states"] = embed(input);
         }}};
    for (std::size_t layer = 0; layer < h_->size(); ++layer) {
      list.push_back({"transformer.h." + std::to_string(layer),
                      {h_->ptr(layer)},
                      [this, layer, &call](const auto& input, auto& values) {
                        values["states"] =
                            run_block(layer, values.at("states"), CausalMask(input), input, call);
                      }});
    }
    list.push_back({"lm_head", {ln_f_.ptr(), head}, [this](const auto& /*input*/, auto& values) {
                      values["states"] = ln_f_(values.at("states"));
                    }});
    return list;
  }

 private:
  Tensor embed(const DecoderInput& input) {
    const Tensor tokens = wte_(input.tokens.ids);
    return drop_(tokens + wpe_(positions_of(input)));
  }

  Tensor run_block(std::size_t layer, const Tensor& x, const CausalMask& mask,
                   const DecoderInput& input, const BlockCaller& call) {
    return call(
        [block = h_->ptr(layer), mask,
         cache = layer_cache(input, layer)](const std::vector<Tensor>& inputs) {
          return block->as<GPT2Block>()->forward(inputs[0], mask, cache);
        },
        {x});
  }

  nn::Embedding wte_;
  nn::Embedding wpe_;
  nn::Dropout drop_;
  nn::ModuleList h_;
  nn::LayerNorm ln_f_;
};

Gpt2Impl::Gpt2Impl(const Gpt2Config& config)
    : LanguageModel("GPT2LMHeadModel", {.vocab_size = config.vocab_size,
                                        .max_positions = config.n_positions,
                                        .head_width = config.n_embd / config.n_head}),
      transformer_(add_child<GPT2Model>(*this, "transformer", config)),
      lm_head_(add_child<Head>(*this, "lm_head",
                               config.tie_word_embeddings
                                   ? transformer_->token_embedding()
                                   : make_table(config.vocab_size, config))) {}

Tensor Gpt2Impl::decode(const DecoderInput& input) {
  return transformer_->forward(input, block_caller());
}

std::vector<ModelLayer> Gpt2Impl::layers() {
  return transformer_->layers(block_caller(), lm_head_);
}

HeadOperands Gpt2Impl::head_operands(const Tensor& states) { return {states, lm_head_->weight()}; }

}  // namespace muster::models
