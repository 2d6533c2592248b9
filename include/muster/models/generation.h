#pragma once

#include <muster/models/language_model.h>

#include <cstdint>
#include <optional>
#include <vector>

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

/// When a beam search that has enough finished beams ends: Transformers' `early_stopping`.
enum class EarlyStopping : std::uint8_t {
  kHeuristic,  ///< False: once no running beam is better at its present length.
  kAtOnce,     ///< True.
  kNever,      ///< "never": once none can become better.
};

/// What generation takes from Transformers' `GenerationConfig`, by its names and with its defaults.
struct GenerationConfig {
  /// Any of them ends a row.
  TokenList end_tokens;
  /// What follows the end of a row. Empty only if no row can end.
  std::optional<std::int64_t> pad_token;
  /// For a model with an encoder.
  std::optional<std::int64_t> start_token;
  /// Empty: always the likeliest token.
  std::optional<Sampling> sampling;

  /// Above 1, it is a beam search.
  std::int64_t num_beams = 1;
  /// A finished beam's score is divided by its number of new tokens to this power.
  double length_penalty = 1;
  EarlyStopping early_stopping = EarlyStopping::kHeuristic;
  bool renormalize_logits = false;

  /// It wins over `max_length`, which counts the prompt. With neither, it is 20.
  std::optional<std::int64_t> max_new_tokens;
  std::optional<std::int64_t> max_length;
  /// In seconds. Ranks that compute the same rows, as under tensor parallelism, must not use it.
  std::optional<double> max_time;
  /// A row ends with the token that completes one of them. They need `token_texts`.
  std::vector<std::string> stop_strings;
  /// What each token of the vocabulary adds to a text.
  std::vector<std::string> token_texts;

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

  /// The mask that Transformers assumes for prompts without one. Undefined: no padding.
  torch::Tensor mask_for(const torch::Tensor& ids) const;
  /// What follows the end of a row in a result.
  std::int64_t filler() const;
  /// How many tokens may follow a prompt of that length.
  std::int64_t room_after(std::int64_t prompt_length) const;
};

/// Fill it by field name. Releases may add fields.
struct GenerationOptions {
  std::uint64_t seed = 0;
  /// Each row draws from a stream of its own number, so batches do not change the result.
  std::int64_t first_row = 0;
  /// Whether each row gets what it would alone. In Transformers, a prompt's padding counts for
  /// penalties and lengths.
  bool ignores_padding = false;
  /// Called with each token as it is chosen. A beam search knows its tokens only at the end.
  std::function<void(std::int64_t row, std::int64_t token, bool is_last)> on_token{};
};

struct Generated {
  /// On the CPU: the prompts, or an encoder-decoder's start token, and then the new tokens.
  torch::Tensor sequences;
  /// Those of each row, without padding.
  std::vector<TokenList> new_tokens;
};

/// Continues each row from its last token that is not padding, until all rows have ended. Under
/// FSDP, call it in `Accelerator::run_uneven`.
Generated generate(LanguageModel& model, const Tokens& prompts, const GenerationConfig& config,
                   const GenerationOptions& options = {});

}  // namespace muster::models
