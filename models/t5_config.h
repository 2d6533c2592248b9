#pragma once

#include "models/config_reader.h"

namespace muster::models {

/// The fields of Transformers' `T5Config` that affect the computation, with its defaults.
struct T5Config {
  std::int64_t vocab_size = 32128;
  std::int64_t d_model = 512;
  std::int64_t d_kv = 64;
  std::int64_t d_ff = 2048;
  std::int64_t num_layers = 6;
  std::int64_t num_decoder_layers = 6;
  std::int64_t num_heads = 8;
  std::int64_t buckets = 32;
  std::int64_t max_distance = 128;
  double dropout_rate = 0.1;
  double layer_norm_epsilon = 1e-6;
  double initializer_factor = 1;
  Activation activation = Activation::kRelu;
  bool is_gated = false;
  bool tie_word_embeddings = true;
  bool scale_decoder_outputs = true;
  std::int64_t pad_token = 0;
  std::int64_t decoder_start_token = 0;

  static T5Config read_from(const ConfigReader& read);
};

}  // namespace muster::models
