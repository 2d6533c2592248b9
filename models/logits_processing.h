#pragma once

#include <muster/models/generation.h>

// What Transformers does to logits before it chooses a token, in its order.
namespace muster::models {

/// One row of a batch, or one beam of it, as it grows.
struct Sequence {
  /// Its place in the batch.
  std::size_t row = 0;
  /// For a model with an encoder, what that reads. Padding on the right has been moved to the left.
  TokenList prompt;
  /// What the decoder has read, and then the new tokens.
  TokenList tokens;
  std::int64_t new_tokens = 0;
  std::int64_t max_new_tokens = 0;
  /// Of a beam: the sum of its tokens' scores.
  float score = 0;

  void append(std::int64_t token) {
    tokens.push_back(token);
    ++new_tokens;
  }
  TokenList continuation() const { return {tokens.end() - new_tokens, tokens.end()}; }
  /// Whether its last token ends it.
  bool has_ended(const GenerationConfig& config) const;
};

std::vector<Sequence> start_sequences(const Tokens& prompts, const GenerationConfig& config,
                                      bool ignores_padding);

/// Applies the config's penalties and bans to [sequences, vocabulary]. The result is on the CPU,
/// unless there is nothing to do.
torch::Tensor process_logits(const torch::Tensor& logits, const std::vector<Sequence>& sequences,
                             const GenerationConfig& config);

/// The probability of drawing each token. Each row of `sorted` has logits in falling order.
torch::Tensor sampling_chances(const torch::Tensor& sorted, const Sampling& sampling);

}  // namespace muster::models
