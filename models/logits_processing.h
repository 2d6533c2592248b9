#pragma once

#include <span>

#include "models/generation_config.h"

// What Transformers does to logits before it chooses a token, in its order.
namespace muster::models {

/// Applies a generation config's penalties and bans. As in Transformers, a prompt's padding counts
/// among its tokens; that on the right counts as if it were on the left.
class LogitsProcessor {
 public:
  /// `config` must outlive it.
  LogitsProcessor(const GenerationConfig& config, const Tokens& prompts,
                  std::int64_t max_new_tokens);

  /// Of [rows, vocabulary]. The result is on the CPU, unless there is nothing to do.
  torch::Tensor process(const torch::Tensor& logits) const;
  /// Each row's next token, on the CPU.
  void append(const torch::Tensor& chosen);

 private:
  bool is_idle() const;
  void apply_history(std::size_t row, std::span<float> scores) const;
  void apply_length(std::span<float> scores) const;

  const GenerationConfig& config_;
  std::int64_t max_new_tokens_;
  std::vector<TokenList> prompts_;
  /// What the decoder has read.
  std::vector<TokenList> histories_;
  std::int64_t new_tokens_ = 0;
};

/// The probability of drawing each token. Each row of `sorted` has logits in falling order.
torch::Tensor sampling_chances(const torch::Tensor& sorted, const Sampling& sampling);

}  // namespace muster::models
