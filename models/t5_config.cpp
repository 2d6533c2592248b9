#include "models/t5_config.h"

#include <nlohmann/json.hpp>

namespace muster::models {
namespace {

void read_feed_forward(const ConfigReader& read, T5Config& config) {
  constexpr std::string_view kGated = "gated-";
  std::string name = "relu";
  read.text("feed_forward_proj", name);
  // Transformers has always run this one with the approximation.
  if (name == "gated-gelu") name += "_new";
  config.is_gated = name.starts_with(kGated);
  const auto activation = activation_named(name.substr(config.is_gated ? kGated.size() : 0));
  if (!activation) {
    read.refuse("feed_forward_proj", "gelu_new, gelu, relu or silu, alone or after \"gated-\"");
  }
  config.activation = *activation;
  read.activation("dense_act_fn", config.activation);
  read.flag("is_gated_act", config.is_gated);
}

}  // namespace

T5Config T5Config::read_from(const ConfigReader& read) {
  T5Config config;
  read.size("vocab_size", config.vocab_size);
  read.size("d_ff", config.d_ff);
  read.layers("num_layers", config.num_layers);
  config.num_decoder_layers = config.num_layers;
  read.layers("num_decoder_layers", config.num_decoder_layers);
  // Transformers takes each of these under two names, and the second wins.
  read.layers("num_hidden_layers", config.num_layers);
  for (const char* key : {"d_model", "hidden_size"}) read.size(key, config.d_model);
  for (const char* key : {"d_kv", "head_dim"}) read.size(key, config.d_kv);
  for (const char* key : {"num_heads", "num_attention_heads"}) read.size(key, config.num_heads);

  read.size("relative_attention_num_buckets", config.buckets);
  read.size("relative_attention_max_distance", config.max_distance);
  if (config.buckets < 4) read.refuse("relative_attention_num_buckets", "4 or more");
  if (config.max_distance <= config.buckets / 2) {
    read.refuse("relative_attention_max_distance", "above half of relative_attention_num_buckets");
  }
  read.fraction("dropout_rate", config.dropout_rate);
  read.fraction("layer_norm_epsilon", config.layer_norm_epsilon);
  read.positive("initializer_factor", config.initializer_factor);
  read_feed_forward(read, config);
  read.flag("tie_word_embeddings", config.tie_word_embeddings);
  config.scale_decoder_outputs = config.tie_word_embeddings;
  read.flag("scale_decoder_outputs", config.scale_decoder_outputs);
  read.require("is_encoder_decoder", true);

  std::optional<std::int64_t> token = config.pad_token;
  read.token("pad_token_id", config.vocab_size, token);
  config.pad_token = token.value();
  read.token("decoder_start_token_id", config.vocab_size, token);
  config.decoder_start_token = token.value();
  return config;
}

}  // namespace muster::models
