#include "models/beam_search.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>

namespace muster::models {

using torch::Tensor;

namespace {

/// One row's search. Its choices are those of Transformers.
class RowSearch {
 public:
  explicit RowSearch(const GenerationConfig& config) : config_(config) {}

  /// So that enough go on even if each beam's best tokens all end it.
  std::int64_t candidates() const {
    return std::max<std::int64_t>(2, 1 + std::ssize(config_.end_tokens)) * config_.num_beams;
  }

  void add_finished(const Sequence& beam) {
    const float score = score_at(beam, beam.new_tokens);
    finished_.insert(
        std::ranges::upper_bound(finished_, score, std::ranges::greater(), &Finished::score),
        {score, beam.continuation()});
    if (std::ssize(finished_) > config_.num_beams) finished_.pop_back();
  }

  bool may_improve(const Sequence& best_running) const {
    if (std::ssize(finished_) < config_.num_beams) return true;
    if (config_.early_stopping == EarlyStopping::kAtOnce) return false;
    const bool gains_by_length =
        config_.early_stopping == EarlyStopping::kNever && config_.length_penalty > 0;
    return score_at(best_running,
                    gains_by_length ? best_running.max_new_tokens : best_running.new_tokens) >
           finished_.back().score;
  }

  TokenList best() const {
    if (!finished_.empty()) return finished_.front().tokens;
    throw std::runtime_error(
        "no beam has a token left to go on with; relax the generation config's bans");
  }

 private:
  struct Finished {
    float score;
    TokenList tokens;
  };

  float score_at(const Sequence& beam, std::int64_t length) const {
    return beam.score / static_cast<float>(std::pow(length, config_.length_penalty));
  }

  const GenerationConfig& config_;
  /// The best comes first.
  std::vector<Finished> finished_;
};

/// Of each beam with each token after it, on the CPU.
Tensor beam_scores(Decoding& decoding, const GenerationConfig& config) {
  const Tensor logs = decoding.next_logits().to(torch::kFloat).log_softmax(1);
  Tensor scores = process_logits(logs, decoding.sequences(), config).cpu();
  if (config.sampling) {
    const auto [sorted, ids] = scores.sort(/*stable=*/true, 1, /*descending=*/true);
    const Tensor is_dropped = sampling_chances(sorted.to(torch::kDouble), *config.sampling).eq(0);
    // A beam keeps a token that does not end it.
    is_dropped.slice(1, 0, std::max<std::int64_t>(2, 1 + std::ssize(config.end_tokens))).zero_();
    scores = scores.scatter(1, ids,
                            (sorted / config.sampling->temperature)
                                .masked_fill(is_dropped, -std::numeric_limits<float>::infinity()));
  }
  if (config.renormalize_logits) scores = scores.log_softmax(1);
  std::vector<float> so_far;
  for (const Sequence& beam : decoding.sequences()) so_far.push_back(beam.score);
  return scores + at::tensor(so_far).unsqueeze(1);
}

/// The largest of these are draws without replacement from the softmax of the scores.
Tensor with_gumbel_noise(const Tensor& scores, Decoding& decoding, std::size_t row) {
  Tensor noisy = scores.clone();
  for (float& score : std::span(noisy.mutable_data_ptr<float>(), noisy.numel())) {
    if (std::isfinite(score)) score -= static_cast<float>(std::log(-std::log(decoding.draw(row))));
  }
  return noisy;
}

struct Continuation {
  Sequence beam;
  std::int64_t parent = 0;
};

/// For the row whose beams are `count` from `first` on. Returns those that go on, the best first.
std::vector<Continuation> extend_row(Decoding& decoding, const Tensor& all_scores,
                                     std::int64_t first, std::int64_t count, RowSearch& search,
                                     const GenerationConfig& config) {
  const Tensor scores = all_scores.narrow(0, first, count).flatten();
  const std::size_t row = decoding.sequences()[first].row;
  const Tensor keys = config.sampling ? with_gumbel_noise(scores, decoding, row) : scores;
  const Tensor best = std::get<1>(keys.topk(std::min(search.candidates(), scores.numel())));
  const bool is_out_of_time = decoding.is_out_of_time();
  std::vector<Continuation> running;
  for (std::int64_t rank = 0; rank < best.numel(); ++rank) {
    const std::int64_t place = best.const_data_ptr<std::int64_t>()[rank];
    const std::int64_t parent = first + (place / all_scores.size(1));
    Sequence beam = decoding.sequences()[parent];
    beam.append(place % all_scores.size(1));
    beam.score = scores.const_data_ptr<float>()[place];
    if (!std::isfinite(beam.score)) continue;
    if (!is_out_of_time && !beam.has_ended(config)) {
      running.push_back({std::move(beam), parent});
    } else if (rank < config.num_beams) {
      search.add_finished(beam);
    }
  }
  std::ranges::stable_sort(running, std::ranges::greater(),
                           [](const Continuation& one) { return one.beam.score; });
  if (running.empty() || !search.may_improve(running.front().beam)) return {};
  running.resize(std::min<std::size_t>(running.size(), config.num_beams));
  return running;
}

}  // namespace

std::vector<TokenList> search_beams(Decoding& decoding, const GenerationConfig& config) {
  std::vector<RowSearch> searches(decoding.sequences().size(), RowSearch(config));
  while (true) {
    const Tensor scores = beam_scores(decoding, config);
    const std::vector<Sequence>& beams = decoding.sequences();
    std::vector<Sequence> longer;
    std::vector<std::int64_t> parents;
    for (auto first = beams.begin(); first != beams.end();) {
      const auto end = std::ranges::upper_bound(beams, first->row, {}, &Sequence::row);
      for (Continuation& next : extend_row(decoding, scores, first - beams.begin(), end - first,
                                           searches[first->row], config)) {
        longer.push_back(std::move(next.beam));
        parents.push_back(next.parent);
      }
      first = end;
    }
    if (longer.empty()) break;
    decoding.advance(std::move(longer), parents);
  }
  std::vector<TokenList> results(searches.size());
  std::ranges::transform(searches, results.begin(), &RowSearch::best);
  return results;
}

}  // namespace muster::models
