#include "models/gpt2_config.h"

#include <nlohmann/json.hpp>

namespace muster::models {

Gpt2Config Gpt2Config::from_json(const nlohmann::json& json) {
  const ConfigReader read(json);
  Gpt2Config config;
  // Transformers takes each of these under two names, and the second wins.
  for (const char* key : {"n_positions", "max_position_embeddings"}) {
    read.size(key, config.n_positions);
  }
  for (const char* key : {"n_embd", "hidden_size"}) read.size(key, config.n_embd);
  for (const char* key : {"n_layer", "num_hidden_layers"}) read.layers(key, config.n_layer);
  for (const char* key : {"n_head", "num_attention_heads"}) read.size(key, config.n_head);
  read.size("vocab_size", config.vocab_size);
  read.size("n_inner", config.n_inner);
  read.activation("activation_function", config.activation);
  read.fraction("resid_pdrop", config.resid_pdrop);
  read.fraction("embd_pdrop", config.embd_pdrop);
  read.fraction("attn_pdrop", config.attn_pdrop);
  read.fraction("layer_norm_epsilon", config.layer_norm_epsilon);
  read.fraction("initializer_range", config.initializer_range);
  read.flag("scale_attn_weights", config.scale_attn_weights);
  read.flag("scale_attn_by_inverse_layer_idx", config.scale_attn_by_inverse_layer_idx);
  read.flag("tie_word_embeddings", config.tie_word_embeddings);
  read.require("add_cross_attention", false);
  read.require_multiple("n_embd", config.n_embd, "n_head", config.n_head);
  return config;
}

}  // namespace muster::models
