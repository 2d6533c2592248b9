#pragma once

#include <cstdint>

#include "models/generation_config.h"

namespace muster::models {

struct GenerationOptions {
  std::int64_t max_new_tokens = 1;
  std::uint64_t seed = 0;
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
