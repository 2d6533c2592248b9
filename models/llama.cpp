#include "models/llama.h"

#include <torch/nn/modules/container/modulelist.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "models/attention.h"
#include "models/layers.h"
#include "models/rope.h"

namespace muster::models {

namespace nn = torch::nn;
using torch::Tensor;

namespace {

/// The fields of Transformers' `LlamaConfig` and its relatives that affect the computation, with
/// their defaults.
struct LlamaConfig {
  explicit LlamaConfig(const ConfigReader& read) : rope(RopeConfig::read_from(read)) {
    take_family(read);
    read.size("vocab_size", vocab_size);
    read.size("hidden_size", hidden_size);
    read.size("intermediate_size", intermediate_size);
    read.layers("num_hidden_layers", layers);
    read.size("num_attention_heads", heads);
    if (family == "Llama" || read.is_null("num_key_value_heads")) key_value_heads = heads;
    read.size("num_key_value_heads", key_value_heads);
    if (family == "Llama") {
      read.require_multiple("hidden_size", hidden_size, "num_attention_heads", heads);
    }
    read.require_multiple("num_attention_heads", heads, "num_key_value_heads", key_value_heads);
    if (family != "Qwen3") head_dim = hidden_size / heads;
    read.size("head_dim", head_dim);
    if (head_dim % 2 != 0 || head_dim == 0) {
      read.refuse("head_dim", "even; by default it is hidden_size per head");
    }
    read.activation("hidden_act", activation);
    read.fraction("initializer_range", deviation);
    read.fraction("rms_norm_eps", epsilon);
    read.fraction("attention_dropout", attention_dropout);
    if (family == "Llama" || family == "Qwen3") read.flag("attention_bias", attention_bias);
    if (family == "Llama") read.flag("mlp_bias", mlp_bias);
    read.flag("tie_word_embeddings", is_tied);
    read.row("pad_token_id", vocab_size, pad_token);
    read.size("max_position_embeddings", positions);
    read_window(read);
  }

  void take_family(const ConfigReader& read) {
    std::string type = "llama";
    read.text("model_type", type);
    if (type == "mistral") {
      family = "Mistral";
      intermediate_size = 14336;
      key_value_heads = 8;
      positions = 131072;
    } else if (type == "qwen2" || type == "qwen3") {
      family = type == "qwen2" ? "Qwen2" : "Qwen3";
      vocab_size = 151936;
      intermediate_size = 22016;
      positions = 32768;
    }
  }

  void read_window(const ConfigReader& read) {
    const bool is_qwen = family.starts_with("Qwen");
    bool has_window = !is_qwen;
    if (family != "Mistral") read.flag("use_sliding_window", has_window);
    if (has_window && family != "Llama" && !read.is_null("sliding_window")) window = 4096;
    if (has_window) read.count("sliding_window", window);
    std::int64_t first_sliding = is_qwen ? 28 : 0;
    if (is_qwen) read.count("max_window_layers", first_sliding);
    const nlohmann::json* kinds = family != "Llama" ? read.find("layer_types") : nullptr;
    if (kinds != nullptr && (!kinds->is_array() || std::ssize(*kinds) != layers)) {
      read.refuse("layer_types", "a list with an entry for each layer");
    }
    for (std::int64_t layer = 0; layer < layers; ++layer) {
      const bool is_chosen =
          kinds != nullptr ? kinds->at(layer) == "sliding_attention" : layer >= first_sliding;
      slides.push_back(window > 0 && is_chosen);
    }
  }

  TextTraits traits() const {
    // Transformers' Llama has no window, but one hides nothing in a row no longer than itself.
    return {.vocab_size = vocab_size,
            .max_positions = family == "Llama" && window > 0 ? std::optional(window) : std::nullopt,
            .positions_key = "sliding_window",
            .context_length = std::max(positions, rope.stretched_positions()),
            .head_width = head_dim};
  }

  /// How the names of its classes start.
  std::string family = "Llama";
  RopeConfig rope;
  std::int64_t vocab_size = 32000;
  std::int64_t hidden_size = 4096;
  std::int64_t intermediate_size = 11008;
  std::int64_t layers = 32;
  std::int64_t heads = 32;
  std::int64_t key_value_heads = 32;
  std::int64_t head_dim = 128;
  std::int64_t positions = 2048;
  /// 0: none.
  std::int64_t window = 0;
  /// For each layer, whether it has that window.
  std::vector<bool> slides;
  Activation activation = Activation::kSilu;
  double deviation = 0.02;
  double epsilon = 1e-6;
  double attention_dropout = 0;
  bool attention_bias = false;
  bool mlp_bias = false;
  bool is_tied = false;
  std::optional<std::int64_t> pad_token;
};

std::shared_ptr<RmsNorm> add_norm(nn::Module& parent, const char* name, const LlamaConfig& config,
                                  std::optional<std::int64_t> width = {}) {
  return add_child<RmsNorm>(parent, name, config.family + "RMSNorm",
                            width.value_or(config.hidden_size), config.epsilon);
}

/// What all layers share in one pass.
struct LlamaPass {
  CausalMask mask;
  Rotation rotation;
};

class LlamaAttention : public nn::Module {
 public:
  explicit LlamaAttention(const LlamaConfig& config)
      : Module(config.family + "Attention"),
        config_(config),
        q_proj_(add_input("q_proj", config.heads)),
        k_proj_(add_input("k_proj", config.key_value_heads)),
        v_proj_(add_input("v_proj", config.key_value_heads)),
        o_proj_(register_module("o_proj",
                                make_linear(config.heads * config.head_dim, config.hidden_size,
                                            config.deviation, config.attention_bias))) {
    if (config.family != "Qwen3") return;
    q_norm_ = add_norm(*this, "q_norm", config, config.head_dim);
    k_norm_ = add_norm(*this, "k_norm", config, config.head_dim);
  }

  Tensor forward(const Tensor& x, const LlamaPass& pass, LayerCache* cache) {
    const auto rotated = [&](const Tensor& heads, const std::shared_ptr<RmsNorm>& norm) {
      return pass.rotation.apply(norm ? norm->forward(heads) : heads);
    };
    const Tensor queries = rotated(split_heads(q_proj_(x), config_.heads), q_norm_);
    KeysAndValues seen{rotated(split_heads(k_proj_(x), config_.key_value_heads), k_norm_),
                       split_heads(v_proj_(x), config_.key_value_heads)};
    if (cache != nullptr) seen = cache->extend(seen);
    return o_proj_(pass.mask.attend(queries, seen, 1 / std::sqrt(config_.head_dim),
                                    is_training() ? config_.attention_dropout : 0.0));
  }

 private:
  nn::Linear add_input(const char* name, std::int64_t heads) {
    return register_module(
        name, make_linear(config_.hidden_size, heads * config_.head_dim, config_.deviation,
                          config_.attention_bias || config_.family == "Qwen2"));
  }

  LlamaConfig config_;
  nn::Linear q_proj_;
  nn::Linear k_proj_;
  nn::Linear v_proj_;
  nn::Linear o_proj_;
  std::shared_ptr<RmsNorm> q_norm_;
  std::shared_ptr<RmsNorm> k_norm_;
};

class LlamaMLP : public nn::Module {
 public:
  explicit LlamaMLP(const LlamaConfig& config)
      : Module(config.family + "MLP"),
        gate_proj_(add("gate_proj", config.hidden_size, config.intermediate_size, config)),
        up_proj_(add("up_proj", config.hidden_size, config.intermediate_size, config)),
        down_proj_(add("down_proj", config.intermediate_size, config.hidden_size, config)),
        act_fn_(add_child<ActivationFunction>(*this, "act_fn", config.activation)) {}

  Tensor forward(const Tensor& x) {
    const Tensor gate = act_fn_->forward(gate_proj_(x));
    return down_proj_(gate * up_proj_(x));
  }

 private:
  nn::Linear add(const char* name, std::int64_t inputs, std::int64_t outputs,
                 const LlamaConfig& config) {
    return register_module(name, make_linear(inputs, outputs, config.deviation, config.mlp_bias));
  }

  nn::Linear gate_proj_;
  nn::Linear up_proj_;
  nn::Linear down_proj_;
  std::shared_ptr<ActivationFunction> act_fn_;
};

class LlamaDecoderLayer : public nn::Module {
 public:
  explicit LlamaDecoderLayer(const LlamaConfig& config)
      : Module(config.family + "DecoderLayer"),
        self_attn_(add_child<LlamaAttention>(*this, "self_attn", config)),
        mlp_(add_child<LlamaMLP>(*this, "mlp", config)),
        input_layernorm_(add_norm(*this, "input_layernorm", config)),
        post_attention_layernorm_(add_norm(*this, "post_attention_layernorm", config)) {}

  Tensor forward(const Tensor& x, const LlamaPass& pass, LayerCache* cache) {
    const Tensor attended = x + self_attn_->forward(input_layernorm_->forward(x), pass, cache);
    return attended + mlp_->forward(post_attention_layernorm_->forward(attended));
  }

 private:
  std::shared_ptr<LlamaAttention> self_attn_;
  std::shared_ptr<LlamaMLP> mlp_;
  std::shared_ptr<RmsNorm> input_layernorm_;
  std::shared_ptr<RmsNorm> post_attention_layernorm_;
};

/// It keeps no buffer of frequencies, which LibTorch would save with the weights.
class LlamaRotaryEmbedding : public nn::Module {
 public:
  explicit LlamaRotaryEmbedding(const LlamaConfig& config)
      : Module(config.family + "RotaryEmbedding"), rope_(config.rope), width_(config.head_dim) {}

  Rotation forward(const Tensor& positions) const { return {rope_, width_, positions}; }

 private:
  RopeConfig rope_;
  std::int64_t width_;
};

class LlamaModel : public nn::Module {
 public:
  LlamaModel(const LlamaConfig& config, const Tensor& table)
      : Module(config.family + "Model"),
        window_(config.window),
        slides_(config.slides),
        embed_tokens_(register_module("embed_tokens", make_embedding(table, config.pad_token))),
        layers_(register_module("layers", nn::ModuleList())),
        norm_(add_norm(*this, "norm", config)),
        rotary_emb_(add_child<LlamaRotaryEmbedding>(*this, "rotary_emb", config)) {
    for (std::int64_t layer = 0; layer < config.layers; ++layer) {
      layers_->push_back(std::make_shared<LlamaDecoderLayer>(config));
    }
  }

  Tensor forward(const DecoderInput& input, const BlockCaller& call) {
    const LlamaPass full{CausalMask(input), rotary_emb_->forward(positions_of(input))};
    const LlamaPass sliding{window_ > 0 ? CausalMask(input, window_) : full.mask, full.rotation};
    Tensor x = embed_tokens_(input.tokens.ids);
    for (std::size_t layer = 0; layer < layers_->size(); ++layer) {
      x = run_block(layer, x, slides_[layer] ? sliding : full, input, call);
    }
    return norm_->forward(x);
  }

  /// `call` must outlive them.
  std::vector<ModelLayer> layers(const BlockCaller& call, const std::shared_ptr<Module>& head) {
    std::vector<ModelLayer> list = {
        {"model.embed_tokens", {embed_tokens_.ptr()}, [this](const auto& input, auto& values) {
           values["states"] = embed_tokens_(input.tokens.ids);
         }}};
    for (std::size_t layer = 0; layer < layers_->size(); ++layer) {
      list.push_back(
          {"model.layers." + std::to_string(layer),
           {layers_->ptr(layer)},
           [this, layer, &call](const DecoderInput& input, ModelLayer::Values& values) {
             const LlamaPass pass{
                 CausalMask(input, slides_[layer] ? std::optional(window_) : std::nullopt),
                 rotary_emb_->forward(positions_of(input))};
             values["states"] = run_block(layer, values.at("states"), pass, input, call);
           }});
    }
    list.push_back({"lm_head", {norm_, head}, [this](const auto& /*input*/, auto& values) {
                      values["states"] = norm_->forward(values.at("states"));
                    }});
    return list;
  }

 private:
  Tensor run_block(std::size_t layer, const Tensor& x, const LlamaPass& pass,
                   const DecoderInput& input, const BlockCaller& call) {
    return call(
        [block = layers_->ptr<LlamaDecoderLayer>(layer), pass, cache = layer_cache(input, layer)](
            const auto& inputs) { return block->forward(inputs[0], pass, cache); },
        {x});
  }

  std::int64_t window_;
  std::vector<bool> slides_;
  nn::Embedding embed_tokens_;
  nn::ModuleList layers_;
  std::shared_ptr<RmsNorm> norm_;
  std::shared_ptr<LlamaRotaryEmbedding> rotary_emb_;
};

class LlamaForCausalLM : public LanguageModel {
 public:
  explicit LlamaForCausalLM(const LlamaConfig& config)
      : LanguageModel(config.family + "ForCausalLM", config.traits()) {
    const auto make_table = [&] {
      return normal_weight(config.vocab_size, config.hidden_size, config.deviation);
    };
    const Tensor table = make_table();
    if (config.pad_token) table.select(0, *config.pad_token).zero_();
    model_ = add_child<LlamaModel>(*this, "model", config, table);
    lm_head_ = add_child<Head>(*this, "lm_head", config.is_tied ? table : make_table());
  }

  Tensor decode(const DecoderInput& input) override {
    return model_->forward(input, block_caller());
  }

  HeadOperands head_operands(const Tensor& states) override { return {states, lm_head_->weight()}; }
  std::vector<ModelLayer> layers() override { return model_->layers(block_caller(), lm_head_); }

 private:
  std::shared_ptr<LlamaModel> model_;
  std::shared_ptr<Head> lm_head_;
};

}  // namespace

std::shared_ptr<LanguageModel> make_llama(const nlohmann::json& config) {
  return std::make_shared<LlamaForCausalLM>(LlamaConfig(ConfigReader(config)));
}

}  // namespace muster::models
