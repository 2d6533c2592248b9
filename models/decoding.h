#pragma once

#include <chrono>
#include <random>

#include "models/attention.h"
#include "models/logits_processing.h"

namespace muster::models {

/// What both ways to generate share. It feeds a model's decoder, first the prompts and then one
/// token at a time, and has a row for each of its sequences.
class Decoding {
 public:
  /// All must outlive it.
  Decoding(LanguageModel& model, const Tokens& prompts, const GenerationConfig& config,
           const GenerationOptions& options);
  Decoding(const Decoding&) = delete;
  Decoding& operator=(const Decoding&) = delete;
  ~Decoding() = default;

  const std::vector<Sequence>& sequences() const { return sequences_; }
  /// [sequences, vocabulary].
  torch::Tensor next_logits();
  /// Goes on with these. Each is one token longer than the present one at that place in `parents`.
  void advance(std::vector<Sequence> longer, const std::vector<std::int64_t>& parents);

  /// From 0 to below 1, out of that row's stream.
  double draw(std::size_t row);
  bool is_out_of_time() const;
  /// Throws if a sequence's largest score is not finite.
  void require_finite(const torch::Tensor& scores, const char* complaint) const;

 private:
  LanguageModel& model_;
  const GenerationConfig& config_;
  std::int64_t first_row_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  std::vector<Sequence> sequences_;
  std::vector<std::mt19937_64> streams_;
  Cache cache_;
  DecoderInput input_;
};

}  // namespace muster::models
