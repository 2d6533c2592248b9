#include "models/logits_processing.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <set>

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

}  // namespace

LogitsProcessor::LogitsProcessor(const GenerationConfig& config, const Tokens& prompts,
                                 std::int64_t max_new_tokens)
    : config_(config), max_new_tokens_(max_new_tokens) {
  if (is_idle()) return;
  prompts_ = lists_of(prompts.ids);
  if (config.start_token) {
    histories_.assign(prompts_.size(), TokenList{*config.start_token});
    return;
  }
  if (prompts.mask.defined()) move_padding_left(prompts_, prompts.mask);
  histories_ = prompts_;
}

bool LogitsProcessor::is_idle() const {
  return config_.repetition_penalty == 1 && config_.encoder_repetition_penalty == 1 &&
         config_.no_repeat_ngram_size == 0 && config_.encoder_no_repeat_ngram_size == 0 &&
         config_.min_new_tokens.value_or(config_.min_length) == 0 &&
         config_.sequence_bias.empty() && config_.suppress_tokens.empty() &&
         config_.begin_suppress_tokens.empty() && config_.forced_first_tokens.empty() &&
         config_.forced_last_tokens.empty() && !config_.remove_invalid_values &&
         config_.decay_factor == 1;
}

Tensor LogitsProcessor::process(const Tensor& logits) const {
  if (is_idle()) return logits;
  Tensor scores = torch::empty(logits.sizes(), torch::kFloat).copy_(logits);
  const auto width = static_cast<std::size_t>(scores.size(1));
  const std::span all(scores.mutable_data_ptr<float>(), histories_.size() * width);
  for (std::size_t row = 0; row < histories_.size(); ++row) {
    apply_history(row, all.subspan(row * width, width));
    apply_length(all.subspan(row * width, width));
  }
  return scores;
}

void LogitsProcessor::append(const Tensor& chosen) {
  ++new_tokens_;
  const auto tokens = chosen.accessor<std::int64_t, 1>();
  for (std::int64_t row = 0; TokenList& history : histories_) history.push_back(tokens[row++]);
}

void LogitsProcessor::apply_history(std::size_t row, std::span<float> scores) const {
  const TokenList& history = histories_[row];
  for (const auto& [tokens, bias] : config_.sequence_bias) {
    // Transformers passes over a sequence that is longer than the history, if only by one.
    if (tokens.size() > history.size()) continue;
    if (ends_in(history, TokenSpan(tokens).first(tokens.size() - 1))) {
      score_of(scores, tokens.back()) += static_cast<float>(bias);
    }
  }
  penalise(scores, prompts_[row], 1 / config_.encoder_repetition_penalty);
  penalise(scores, history, config_.repetition_penalty);
  ban_ngrams(scores, history, history, config_.no_repeat_ngram_size);
  ban_ngrams(scores, prompts_[row], history, config_.encoder_no_repeat_ngram_size);
}

void LogitsProcessor::apply_length(std::span<float> scores) const {
  const std::int64_t length = std::ssize(histories_.front());
  const std::int64_t prompt_length = length - new_tokens_;
  if (new_tokens_ < config_.min_new_tokens.value_or(config_.min_length - prompt_length)) {
    ban(scores, config_.end_tokens);
  }
  if (length == 1) force(scores, config_.forced_first_tokens);
  if (new_tokens_ == max_new_tokens_ - 1) force(scores, config_.forced_last_tokens);
  if (config_.remove_invalid_values) {
    torch::from_blob(scores.data(), {std::ssize(scores)}, torch::kFloat).nan_to_num_();
  }
  if (config_.decay_factor != 1 && new_tokens_ > config_.decay_start) {
    const double gain = std::pow(config_.decay_factor, new_tokens_ - config_.decay_start) - 1;
    for (const std::int64_t token : config_.end_tokens) {
      float& score = score_of(scores, token);
      if (std::isfinite(score)) score += std::abs(score) * static_cast<float>(gain);
    }
  }
  ban(scores, config_.suppress_tokens);
  const bool first_is_forced = prompt_length == 1 && !config_.forced_first_tokens.empty();
  if (new_tokens_ == (first_is_forced ? 1 : 0)) ban(scores, config_.begin_suppress_tokens);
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
