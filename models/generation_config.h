#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <vector>

#include "models/language_model.h"

// What generation takes from Transformers' `GenerationConfig`, by its names and with its defaults.
namespace muster::models {

using TokenList = std::vector<std::int64_t>;

/// Which tokens may be drawn.
struct Sampling {
  double temperature = 1;
  /// 0: any number.
  std::int64_t top_k = 50;
  double top_p = 1;
  double min_p = 0;
  double typical_p = 1;
  double epsilon_cutoff = 0;
  double eta_cutoff = 0;
};

/// Added to the logit of the last token, wherever the others have just come.
struct SequenceBias {
  TokenList tokens;
  double bias = 0;
};

struct GenerationConfig {
  /// Any of them ends a row.
  TokenList end_tokens;
  /// What follows the end of a row. Empty only if no row can end.
  std::optional<std::int64_t> pad_token;
  /// For a model with an encoder.
  std::optional<std::int64_t> start_token;
  /// Empty: always the likeliest token.
  std::optional<Sampling> sampling;

  double repetition_penalty = 1;
  double encoder_repetition_penalty = 1;
  std::int64_t no_repeat_ngram_size = 0;
  std::int64_t encoder_no_repeat_ngram_size = 0;
  /// With the prompt. `min_new_tokens` wins over it.
  std::int64_t min_length = 0;
  std::optional<std::int64_t> min_new_tokens;
  /// With `bad_words_ids`, whose bias is minus infinity.
  std::vector<SequenceBias> sequence_bias;
  TokenList suppress_tokens;
  TokenList begin_suppress_tokens;
  TokenList forced_first_tokens;
  TokenList forced_last_tokens;
  bool remove_invalid_values = false;
  /// `exponential_decay_length_penalty`: from so many new tokens on, each makes the end likelier.
  std::int64_t decay_start = 0;
  double decay_factor = 1;

  /// Throws `std::invalid_argument`, naming the key, for what generation cannot honour.
  static GenerationConfig from_json(const nlohmann::json& json, const TextTraits& traits);

  /// The mask that Transformers assumes for prompts without one. Undefined: no padding.
  torch::Tensor mask_for(const torch::Tensor& ids) const;
};

}  // namespace muster::models
