#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>

#include "models/config_reader.h"

namespace muster::models {

/// The fields of Transformers' `GPT2Config` that affect the computation, with its defaults.
struct Gpt2Config {
  std::int64_t vocab_size = 50257;
  std::int64_t n_positions = 1024;
  std::int64_t n_embd = 768;
  std::int64_t n_layer = 12;
  std::int64_t n_head = 12;
  /// 0: four times `n_embd`.
  std::int64_t n_inner = 0;
  Activation activation = Activation::kGeluTanh;
  double resid_pdrop = 0.1;
  double embd_pdrop = 0.1;
  double attn_pdrop = 0.1;
  double layer_norm_epsilon = 1e-5;
  double initializer_range = 0.02;
  bool scale_attn_weights = true;
  bool scale_attn_by_inverse_layer_idx = false;
  bool tie_word_embeddings = true;

  /// Throws `std::invalid_argument`, naming the key, for what this model cannot honour.
  static Gpt2Config from_json(const nlohmann::json& json);
};

}  // namespace muster::models
