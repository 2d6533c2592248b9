#include "models/t5.h"

#include <torch/nn/modules/container/modulelist.h>
#include <torch/nn/modules/dropout.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "models/attention.h"
#include "models/layers.h"
#include "models/t5_config.h"

namespace muster::models {

namespace nn = torch::nn;
using torch::Tensor;

namespace {

enum class Side : std::uint8_t { kEncoder, kDecoder };

std::shared_ptr<RmsNorm> add_norm(nn::Module& parent, const char* name, const T5Config& config) {
  return add_child<RmsNorm>(parent, name, "T5LayerNorm", config.d_model, config.layer_norm_epsilon,
                            config.initializer_factor);
}

nn::Linear add_linear(nn::Module& parent, const char* name, std::int64_t inputs,
                      std::int64_t outputs, double factor) {
  return parent.register_module(name, make_linear(inputs, outputs, factor / std::sqrt(inputs)));
}

nn::Dropout add_dropout(nn::Module& parent, const T5Config& config) {
  return parent.register_module("dropout", nn::Dropout(config.dropout_rate));
}

/// Near distances have a bucket each, and far ones share buckets of growing size. `offsets` is how
/// far each key lies after its query.
Tensor distance_buckets(const Tensor& offsets, Side side, const T5Config& config) {
  const bool looks_ahead = side == Side::kEncoder;
  const std::int64_t count = looks_ahead ? config.buckets / 2 : config.buckets;
  const std::int64_t exact = count / 2;
  const Tensor distance = looks_ahead ? offsets.abs() : offsets.neg().clamp_min(0);
  // The steps and their types are Transformers', so that distances on a border fall alike.
  const double range =
      std::log(static_cast<double>(config.max_distance) / static_cast<double>(exact));
  const Tensor steps =
      (distance.clamp_min(exact).to(torch::kFloat) / exact).log() / range * (count - exact);
  const Tensor buckets = torch::where(distance.lt(exact), distance,
                                      (steps.to(torch::kLong) + exact).clamp_max(count - 1));
  return looks_ahead ? buckets + (offsets.gt(0) * count) : buckets;
}

Tensor hide(const Tensor& bias, const Tensor& hidden) {
  return bias.masked_fill(hidden, -std::numeric_limits<double>::infinity());
}

Tensor padding_of(const Tensor& mask) { return mask.logical_not().unsqueeze(1).unsqueeze(1); }

class T5Attention : public nn::Module {
 public:
  T5Attention(const T5Config& config, bool has_bias)
      : config_(config),
        q_(add_linear(*this, "q", config.d_model, inner(),
                      config.initializer_factor / std::sqrt(config.d_kv))),
        k_(add_linear(*this, "k", config.d_model, inner(), config.initializer_factor)),
        v_(add_linear(*this, "v", config.d_model, inner(), config.initializer_factor)),
        o_(add_linear(*this, "o", inner(), config.d_model, config.initializer_factor)) {
    if (!has_bias) return;
    const double deviation = config.initializer_factor / std::sqrt(config.d_model);
    relative_attention_bias_ =
        register_module("relative_attention_bias",
                        make_embedding(normal_weight(config.buckets, config.num_heads, deviation)));
  }

  /// What is added to the scores: [rows or 1, heads, new tokens, all tokens].
  Tensor bias_for(const Tokens& tokens, std::int64_t past, Side side) {
    const Tensor positions = torch::arange(past + tokens.ids.size(1), tokens.ids.options());
    const Tensor offsets = positions.unsqueeze(0) - positions.slice(0, past).unsqueeze(1);
    Tensor bias = relative_attention_bias_(distance_buckets(offsets, side, config_))
                      .permute({2, 0, 1})
                      .unsqueeze(0);
    if (tokens.mask.defined()) bias = hide(bias, padding_of(tokens.mask));
    if (side == Side::kDecoder) bias = hide(bias, offsets.gt(0));
    return bias.contiguous();
  }

  Tensor queries_of(const Tensor& x) { return split_heads(q_(x), config_.num_heads); }

  KeysAndValues keys_and_values_of(const Tensor& x) {
    return {split_heads(k_(x), config_.num_heads), split_heads(v_(x), config_.num_heads)};
  }

  Tensor forward(const Tensor& queries, const KeysAndValues& seen,
                 const std::optional<Tensor>& bias) {
    return o_(join_heads(torch::scaled_dot_product_attention(
        queries, seen.keys, seen.values, bias, is_training() ? config_.dropout_rate : 0.0,
        /*is_causal=*/false, /*scale=*/1.0)));
  }

 private:
  std::int64_t inner() const { return config_.num_heads * config_.d_kv; }

  T5Config config_;
  nn::Linear q_;
  nn::Linear k_;
  nn::Linear v_;
  nn::Linear o_;
  nn::Embedding relative_attention_bias_{nullptr};
};

class T5LayerSelfAttention : public nn::Module {
 public:
  T5LayerSelfAttention(const T5Config& config, bool has_bias)
      : attention_(add_child<T5Attention>(*this, "SelfAttention", config, has_bias)),
        layer_norm_(add_norm(*this, "layer_norm", config)),
        dropout_(add_dropout(*this, config)) {}

  T5Attention& attention() { return *attention_; }

  Tensor forward(const Tensor& x, const Tensor& bias, LayerCache* cache) {
    const Tensor normal = layer_norm_->forward(x);
    const Tensor queries = attention_->queries_of(normal);
    KeysAndValues seen = attention_->keys_and_values_of(normal);
    if (cache != nullptr) seen = cache->extend(seen);
    return x + dropout_(attention_->forward(queries, seen, bias));
  }

 private:
  std::shared_ptr<T5Attention> attention_;
  std::shared_ptr<RmsNorm> layer_norm_;
  nn::Dropout dropout_;
};

class T5LayerCrossAttention : public nn::Module {
 public:
  explicit T5LayerCrossAttention(const T5Config& config)
      : attention_(add_child<T5Attention>(*this, "EncDecAttention", config, false)),
        layer_norm_(add_norm(*this, "layer_norm", config)),
        dropout_(add_dropout(*this, config)) {}

  Tensor forward(const Tensor& x, const Encoded& encoded, LayerCache* cache) {
    const Tensor queries = attention_->queries_of(layer_norm_->forward(x));
    KeysAndValues uncached;
    KeysAndValues& seen = cache != nullptr ? cache->encoded : uncached;
    if (!seen.keys.defined()) seen = attention_->keys_and_values_of(encoded.states);
    std::optional<Tensor> allowed;
    if (encoded.mask.defined()) allowed = encoded.mask.unsqueeze(1).unsqueeze(1);
    return x + dropout_(attention_->forward(queries, seen, allowed));
  }

 private:
  std::shared_ptr<T5Attention> attention_;
  std::shared_ptr<RmsNorm> layer_norm_;
  nn::Dropout dropout_;
};

class T5Dense : public nn::Module {
 public:
  explicit T5Dense(const T5Config& config)
      : Module(config.is_gated ? "T5DenseGatedActDense" : "T5DenseActDense"),
        wi_(add_input(config.is_gated ? "wi_0" : "wi", config)),
        wi_1_(config.is_gated ? add_input("wi_1", config) : nn::Linear(nullptr)),
        wo_(add_linear(*this, "wo", config.d_ff, config.d_model, config.initializer_factor)),
        dropout_(add_dropout(*this, config)),
        act_(add_child<ActivationFunction>(*this, "act", config.activation)) {}

  Tensor forward(const Tensor& x) {
    const Tensor active = act_->forward(wi_(x));
    return wo_(dropout_(wi_1_ ? active * wi_1_(x) : active));
  }

 private:
  nn::Linear add_input(const char* name, const T5Config& config) {
    return add_linear(*this, name, config.d_model, config.d_ff, config.initializer_factor);
  }

  nn::Linear wi_;
  nn::Linear wi_1_;
  nn::Linear wo_;
  nn::Dropout dropout_;
  std::shared_ptr<ActivationFunction> act_;
};

class T5LayerFF : public nn::Module {
 public:
  explicit T5LayerFF(const T5Config& config)
      : dense_(add_child<T5Dense>(*this, "DenseReluDense", config)),
        layer_norm_(add_norm(*this, "layer_norm", config)),
        dropout_(add_dropout(*this, config)) {}

  Tensor forward(const Tensor& x) { return x + dropout_(dense_->forward(layer_norm_->forward(x))); }

 private:
  std::shared_ptr<T5Dense> dense_;
  std::shared_ptr<RmsNorm> layer_norm_;
  nn::Dropout dropout_;
};

class T5Block : public nn::Module {
 public:
  T5Block(const T5Config& config, Side side, bool has_bias)
      : self_(std::make_shared<T5LayerSelfAttention>(config, has_bias)),
        cross_(side == Side::kDecoder ? std::make_shared<T5LayerCrossAttention>(config) : nullptr),
        feed_forward_(std::make_shared<T5LayerFF>(config)) {
    const auto layer = register_module("layer", nn::ModuleList());
    layer->push_back(self_);
    if (cross_) layer->push_back(cross_);
    layer->push_back(feed_forward_);
  }

  T5Attention& self_attention() { return self_->attention(); }

  Tensor forward(const Tensor& x, const Tensor& bias, const Encoded& encoded, LayerCache* cache) {
    const Tensor attended = self_->forward(x, bias, cache);
    return feed_forward_->forward(cross_ ? cross_->forward(attended, encoded, cache) : attended);
  }

 private:
  std::shared_ptr<T5LayerSelfAttention> self_;
  std::shared_ptr<T5LayerCrossAttention> cross_;
  std::shared_ptr<T5LayerFF> feed_forward_;
};

class T5Stack : public nn::Module {
 public:
  T5Stack(const T5Config& config, Side side, const Tensor& table)
      : side_(side),
        embed_tokens_(register_module("embed_tokens", make_embedding(table))),
        block_(register_module("block", nn::ModuleList())),
        final_layer_norm_(add_norm(*this, "final_layer_norm", config)),
        dropout_(add_dropout(*this, config)) {
    const auto layers = side == Side::kEncoder ? config.num_layers : config.num_decoder_layers;
    for (std::int64_t layer = 0; layer < layers; ++layer) {
      block_->push_back(std::make_shared<T5Block>(config, side, layer == 0));
    }
  }

  Tensor forward(const DecoderInput& input, const BlockCaller& call) {
    ModelLayer::Values values;
    for (const ModelLayer& layer : layers(call)) layer.run(input, values);
    return values.at(result_name());
  }

  /// `call` must outlive them.
  std::vector<ModelLayer> layers(const BlockCaller& call) {
    const std::string path = side_ == Side::kEncoder ? "encoder." : "decoder.";
    std::vector<ModelLayer> list = {
        {path + "embed_tokens", {embed_tokens_.ptr()}, [this](const auto& input, auto& values) {
           values["states"] = dropout_(embed_tokens_(input.tokens.ids));
         }}};
    for (std::size_t layer = 0; layer < block_->size(); ++layer) {
      list.push_back({path + "block." + std::to_string(layer),
                      {block_->ptr(layer)},
                      std::bind_front(&T5Stack::run_block, this, layer, std::cref(call))});
    }
    list.push_back({path + "final_layer_norm",
                    {final_layer_norm_},
                    [this](const auto& /*input*/, auto& values) {
                      const Tensor states =
                          dropout_(final_layer_norm_->forward(values.at("states")));
                      for (const char* name : {"states", "bias", "encoded"}) values.erase(name);
                      values[result_name()] = states;
                    }});
    for (ModelLayer& layer : list) layer.is_of_encoder = side_ == Side::kEncoder;
    return list;
  }

 private:
  const char* result_name() const { return side_ == Side::kEncoder ? "encoded" : "states"; }

  void run_block(std::size_t layer, const BlockCaller& call, const DecoderInput& input,
                 ModelLayer::Values& values) {
    const auto block = block_->ptr<T5Block>(layer);
    // All blocks use the bias of the first.
    if (layer == 0) {
      values["bias"] = block->self_attention().bias_for(input.tokens, cached_length(input), side_);
    }
    std::vector<Tensor> inputs = {values.at("states"), values.at("bias")};
    if (side_ == Side::kDecoder) {
      inputs.push_back(values.contains("encoded") ? values.at("encoded") : input.encoded.states);
    }
    values["states"] = call(
        [block, mask = input.encoded.mask,
         cache = layer_cache(input, layer)](const std::vector<Tensor>& given) {
          const Encoded encoded{given.size() > 2 ? given[2] : Tensor(), mask};
          return block->forward(given[0], given[1], encoded, cache);
        },
        inputs);
  }

  Side side_;
  nn::Embedding embed_tokens_;
  nn::ModuleList block_;
  std::shared_ptr<RmsNorm> final_layer_norm_;
  nn::Dropout dropout_;
};

class T5ForConditionalGeneration : public LanguageModel {
 public:
  explicit T5ForConditionalGeneration(const T5Config& config)
      : LanguageModel("T5ForConditionalGeneration",
                      {.vocab_size = config.vocab_size,
                       .decoder_start_token = config.decoder_start_token,
                       .pad_token = config.pad_token,
                       .head_width = config.d_kv}),
        scale_(config.scale_decoder_outputs ? 1 / std::sqrt(config.d_model) : 1) {
    const auto make_table = [&] {
      return normal_weight(config.vocab_size, config.d_model, config.initializer_factor);
    };
    const Tensor table = make_table();
    register_module("shared", make_embedding(table));
    encoder_ = add_child<T5Stack>(*this, "encoder", config, Side::kEncoder, table);
    decoder_ = add_child<T5Stack>(*this, "decoder", config, Side::kDecoder, table);
    lm_head_ = add_child<Head>(*this, "lm_head", config.tie_word_embeddings ? table : make_table());
  }

  Encoded encode(const Tokens& tokens) override {
    if (!tokens.lengths.empty()) {
      throw std::invalid_argument("T5 takes padded rows, and no packed ones");
    }
    return {encoder_->forward({.tokens = tokens}, block_caller()), tokens.mask};
  }

  Tensor decode(const DecoderInput& input) override {
    return decoder_->forward(input, block_caller());
  }

  HeadOperands head_operands(const Tensor& states) override {
    return {states * scale_, lm_head_->weight()};
  }

  std::vector<ModelLayer> layers() override {
    std::vector<ModelLayer> list = encoder_->layers(block_caller());
    std::ranges::move(decoder_->layers(block_caller()), std::back_inserter(list));
    list.back().name = "lm_head";
    list.back().modules.push_back(lm_head_);
    return list;
  }

 private:
  double scale_;
  std::shared_ptr<T5Stack> encoder_;
  std::shared_ptr<T5Stack> decoder_;
  std::shared_ptr<Head> lm_head_;
};

}  // namespace

std::shared_ptr<LanguageModel> make_t5(const nlohmann::json& config, StoredHead head) {
  T5Config settings = T5Config::read_from(ConfigReader(config));
  // A config that says "not tied" is believed, so that a lost head is an error. The original T5,
  // which scales, has its tied weight under all names in files from `torch.save`.
  if (head == StoredHead::kOwn || (head == StoredHead::kCopy && !settings.scale_decoder_outputs)) {
    settings.tie_word_embeddings = false;
  }
  return std::make_shared<T5ForConditionalGeneration>(settings);
}

}  // namespace muster::models
