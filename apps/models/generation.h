#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <vector>

#include "apps/models/language_model.h"

namespace muster::models {

/// What generation takes from Transformers' `GenerationConfig`.
struct GenerationConfig {
  /// Any of them ends a row.
  std::vector<std::int64_t> end_tokens;
  /// What follows the end of a row. Empty only if no row can end.
  std::optional<std::int64_t> pad_token;
  /// For a model with an encoder.
  std::optional<std::int64_t> start_token;

  /// Throws `std::invalid_argument`, naming the key, for what generation cannot honour.
  static GenerationConfig from_json(const nlohmann::json& json, const TextTraits& traits);

  /// The mask that Transformers assumes for prompts without one. Undefined: no padding.
  torch::Tensor mask_for(const torch::Tensor& ids) const;
};

/// Tokens are drawn from the likeliest few whose probabilities reach `top_p` together.
struct Sampling {
  double top_p = 1;
  double temperature = 1;
  std::uint64_t seed = 0;
};

struct GenerationOptions {
  std::int64_t max_new_tokens = 1;
  /// Empty: always the likeliest token.
  std::optional<Sampling> sampling;
  /// Each row draws from a stream of its own number, so batches do not change the result.
  std::int64_t first_row = 0;
};

struct Generated {
  /// On the CPU: the prompts, or an encoder-decoder's start token, and then the new tokens.
  torch::Tensor sequences;
  /// Of all rows, without the padding.
  std::int64_t new_tokens = 0;
};

/// Continues each row from its last token that is not padding, until all rows have ended.
Generated generate(LanguageModel& model, const Tokens& prompts, const GenerationConfig& config,
                   const GenerationOptions& options);

}  // namespace muster::models
