#include "models/logits_processing.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <set>
#include <span>

namespace muster::models {

using torch::Tensor;

namespace {

constexpr float kBanned = -std::numeric_limits<float>::infinity();

using TokenSpan = std::span<const std::int64_t>;

float& score_of(std::span<float> scores, std::int64_t token) {
  return scores[static_cast<std::size_t>(token)];
}

bool ends_in(TokenSpan history, TokenSpan tail) {
  return tail.size() <= history.size() && std::ranges::equal(history.last(tail.size()), tail);
}

void ban(std::span<float> scores, const TokenList& tokens) {
  for (const std::int64_t token : tokens) score_of(scores, token) = kBanned;
}

void force(std::span<float> scores, const TokenList& tokens) {
  if (tokens.empty()) return;
  std::ranges::fill(scores, kBanned);
  for (const std::int64_t token : tokens) score_of(scores, token) = 0;
}

void penalise(std::span<float> scores, const TokenList& tokens, double penalty) {
  if (penalty == 1) return;
  const auto factor = static_cast<float>(penalty);
  for (const std::int64_t token : std::set<std::int64_t>(tokens.begin(), tokens.end())) {
    float& score = score_of(scores, token);
    score = score < 0 ? score * factor : score / factor;
  }
}

/// Bans each token with which the history would end in an n-gram of `source`.
void ban_ngrams(std::span<float> scores, TokenSpan source, TokenSpan history, std::int64_t n) {
  const auto size = static_cast<std::size_t>(n);
  for (std::size_t first = 0; size > 0 && first + size <= source.size(); ++first) {
    if (!ends_in(history, source.subspan(first, size - 1))) continue;
    score_of(scores, source[first + size - 1]) = kBanned;
  }
}

std::vector<TokenList> lists_of(const Tensor& rows) {
  const Tensor whole = rows.to(torch::kCPU, torch::kLong).contiguous();
  std::vector<TokenList> lists;
  for (const Tensor& row : whole.unbind()) {
    const auto* first = row.const_data_ptr<std::int64_t>();
    lists.emplace_back(first, first + row.numel());
  }
  return lists;
}

void move_padding_left(std::vector<TokenList>& rows, const Tensor& mask) {
  const std::vector<TokenList> masks = lists_of(mask);
  for (std::size_t row = 0; row < rows.size(); ++row) {
    const auto padding = std::find(masks[row].rbegin(), masks[row].rend(), 1) - masks[row].rbegin();
    std::rotate(rows[row].begin(), rows[row].end() - padding, rows[row].end());
  }
}

Tensor entropy_of(const Tensor& chances) {
  return torch::xlogy(chances, chances).sum(1, /*keepdim=*/true).neg();
}

/// The tokens whose surprise is nearest to the expected one are kept, until they have `mass`.
Tensor untypical(const Tensor& chances, double mass) {
  const Tensor distance = (chances.log() + entropy_of(chances)).abs();
  const auto [nearest, order] = distance.sort(/*dim=*/1);
  const Tensor last = chances.gather(1, order).cumsum(1).lt(mass).sum(1, /*keepdim=*/true);
  return distance.gt(nearest.gather(1, last.clamp_max(chances.size(1) - 1)));
}

bool changes_no_logits(const GenerationConfig& config) {
  return config.repetition_penalty == 1 && config.encoder_repetition_penalty == 1 &&
         config.no_repeat_ngram_size == 0 && config.encoder_no_repeat_ngram_size == 0 &&
         config.min_new_tokens.value_or(config.min_length) == 0 && config.sequence_bias.empty() &&
         config.suppress_tokens.empty() && config.begin_suppress_tokens.empty() &&
         config.forced_first_tokens.empty() && config.forced_last_tokens.empty() &&
         !config.remove_invalid_values && config.decay_factor == 1;
}

void apply_history(std::span<float> scores, const Sequence& sequence,
                   const GenerationConfig& config) {
  const TokenList& history = sequence.tokens;
  for (const auto& [tokens, bias] : config.sequence_bias) {
    // Transformers passes over a sequence that is longer than the history, if only by one.
    if (tokens.size() > history.size()) continue;
    if (ends_in(history, TokenSpan(tokens).first(tokens.size() - 1))) {
      score_of(scores, tokens.back()) += static_cast<float>(bias);
    }
  }
  penalise(scores, sequence.prompt, 1 / config.encoder_repetition_penalty);
  penalise(scores, history, config.repetition_penalty);
  ban_ngrams(scores, history, history, config.no_repeat_ngram_size);
  ban_ngrams(scores, sequence.prompt, history, config.encoder_no_repeat_ngram_size);
}

void apply_length(std::span<float> scores, const Sequence& sequence,
                  const GenerationConfig& config) {
  const std::int64_t length = std::ssize(sequence.tokens);
  const std::int64_t prompt_length = length - sequence.new_tokens;
  if (sequence.new_tokens < config.min_new_tokens.value_or(config.min_length - prompt_length)) {
    ban(scores, config.end_tokens);
  }
  if (length == 1) force(scores, config.forced_first_tokens);
  if (sequence.new_tokens == sequence.max_new_tokens - 1) force(scores, config.forced_last_tokens);
  if (config.remove_invalid_values) {
    torch::from_blob(scores.data(), {std::ssize(scores)}, torch::kFloat).nan_to_num_();
  }
  if (config.decay_factor != 1 && sequence.new_tokens > config.decay_start) {
    const double gain = std::pow(config.decay_factor, sequence.new_tokens - config.decay_start) - 1;
    for (const std::int64_t token : config.end_tokens) {
      float& score = score_of(scores, token);
      if (std::isfinite(score)) score += std::abs(score) * static_cast<float>(gain);
    }
  }
  ban(scores, config.suppress_tokens);
  const bool first_is_forced = prompt_length == 1 && !config.forced_first_tokens.empty();
  if (sequence.new_tokens == (first_is_forced ? 1 : 0)) ban(scores, config.begin_suppress_tokens);
}

bool completes_stop_string(const TokenList& tokens, const GenerationConfig& config) {
  const auto text_of = [&](std::int64_t token) {
    // A model may have more tokens than its tokenizer.
    return token < std::ssize(config.token_texts) ? config.token_texts[token] : std::string();
  };
  const std::string last = text_of(tokens.back());
  return std::ranges::any_of(config.stop_strings, [&](const std::string& stop) {
    std::string before;
    for (auto token = tokens.rbegin() + 1; token != tokens.rend() && before.size() < stop.size();
         ++token) {
      before.insert(0, text_of(*token));
    }
    before.erase(0, before.size() - std::min(before.size(), stop.size() - 1));
    return (before + last).find(stop) != std::string::npos;
  });
}

}  // namespace

bool Sequence::has_ended(const GenerationConfig& config) const {
  return new_tokens > 0 && (new_tokens >= max_new_tokens ||
                            std::ranges::count(config.end_tokens, tokens.back()) > 0 ||
                            completes_stop_string(tokens, config));
}

std::vector<Sequence> start_sequences(const Tokens& prompts, const GenerationConfig& config,
                                      bool ignores_padding) {
  std::vector<TokenList> rows = lists_of(prompts.ids);
  if (prompts.mask.defined() && ignores_padding) {
    const std::vector<TokenList> masks = lists_of(prompts.mask);
    for (std::size_t row = 0; row < rows.size(); ++row) {
      const TokenList padded = std::exchange(rows[row], {});
      for (std::size_t i = 0; i < padded.size(); ++i) {
        if (masks[row][i] != 0) rows[row].push_back(padded[i]);
      }
    }
  } else if (prompts.mask.defined() && !config.start_token) {
    move_padding_left(rows, prompts.mask);
  }
  std::vector<Sequence> sequences;
  for (const TokenList& prompt : rows) {
    const TokenList read = config.start_token ? TokenList{*config.start_token} : prompt;
    sequences.push_back({sequences.size(), prompt, read, 0, config.room_after(std::ssize(read))});
  }
  return sequences;
}

Tensor process_logits(const Tensor& logits, const std::vector<Sequence>& sequences,
                      const GenerationConfig& config) {
  if (changes_no_logits(config)) return logits;
  Tensor scores = torch::empty(logits.sizes(), torch::kFloat).copy_(logits);
  const auto width = static_cast<std::size_t>(scores.size(1));
  const std::span all(scores.mutable_data_ptr<float>(), sequences.size() * width);
  for (std::size_t i = 0; i < sequences.size(); ++i) {
    apply_history(all.subspan(i * width, width), sequences[i], config);
    apply_length(all.subspan(i * width, width), sequences[i], config);
  }
  return scores;
}

Tensor sampling_chances(const Tensor& sorted, const Sampling& sampling) {
  Tensor chances = (sorted / sampling.temperature).softmax(1);
  const auto drop = [&](const Tensor& unwanted) {
    chances = chances.masked_fill(unwanted, 0);
    chances /= chances.sum(1, /*keepdim=*/true);
  };
  const auto likeliest = [&] { return chances.amax(1, /*keepdim=*/true); };
  if (sampling.top_k > 0 && sampling.top_k < sorted.size(1)) {
    drop(sorted.lt(sorted.narrow(1, sampling.top_k - 1, 1)));
  }
  if (sampling.top_p < 1) {
    const Tensor is_enough = chances.cumsum(1).ge(sampling.top_p);
    drop(torch::constant_pad_nd(is_enough.slice(1, 0, -1), {1, 0}, false));
  }
  if (sampling.min_p > 0) drop(chances.lt(likeliest() * sampling.min_p));
  if (sampling.typical_p < 1) drop(untypical(chances, sampling.typical_p));
  if (const double cutoff = sampling.epsilon_cutoff; cutoff > 0 && cutoff < 1) {
    drop(chances.lt(likeliest().clamp_max(cutoff)));
  }
  if (const double cutoff = sampling.eta_cutoff; cutoff > 0 && cutoff < 1) {
    const Tensor least = (entropy_of(chances).neg().exp() * std::sqrt(cutoff)).clamp_max(cutoff);
    drop(chances.lt(likeliest().minimum(least)));
  }
  return chances;
}

}  // namespace muster::models
