#include <ATen/Context.h>
#include <c10/util/ScopeExit.h>
#include <muster/models/generation.h>
#include <torch/utils.h>

#include "models/beam_search.h"
#include "models/decoding.h"

namespace muster::models {

using torch::Tensor;

namespace {

Tensor sample_tokens(const Tensor& scores, const Sampling& sampling, Decoding& decoding) {
  const Tensor wide = scores.to(torch::kCPU, torch::kDouble);
  decoding.require_finite(wide, "leave no token to draw; relax the generation config's bans");
  const auto [sorted, ids] = wide.sort(/*stable=*/true, 1, /*descending=*/true);
  const Tensor totals = sampling_chances(sorted, sampling).cumsum(1);
  std::vector<double> draws;
  for (const Sequence& sequence : decoding.sequences()) {
    draws.push_back(decoding.draw(sequence.row));
  }
  const Tensor point = at::tensor(draws).unsqueeze(1) * totals.slice(1, -1);
  return ids.gather(1, totals.le(point).sum(1, /*keepdim=*/true)).squeeze(1);
}

/// A row that has ended leaves the batch.
std::vector<TokenList> choose_one_by_one(Decoding& decoding, const GenerationConfig& config,
                                         const GenerationOptions& options) {
  std::vector<TokenList> results(decoding.sequences().size());
  while (true) {
    const Tensor scores = process_logits(decoding.next_logits(), decoding.sequences(), config);
    const Tensor chosen = config.sampling ? sample_tokens(scores, *config.sampling, decoding)
                                          : scores.argmax(1).cpu();
    const bool is_out_of_time = decoding.is_out_of_time();
    std::vector<Sequence> longer;
    std::vector<std::int64_t> parents;
    for (std::int64_t place = 0; place < chosen.numel(); ++place) {
      Sequence sequence = decoding.sequences()[place];
      sequence.append(chosen.const_data_ptr<std::int64_t>()[place]);
      results[sequence.row].push_back(sequence.tokens.back());
      const bool is_last = is_out_of_time || sequence.has_ended(config);
      if (options.on_token) {
        options.on_token(static_cast<std::int64_t>(sequence.row), sequence.tokens.back(), is_last);
      }
      if (is_last) continue;
      longer.push_back(std::move(sequence));
      parents.push_back(place);
    }
    if (longer.empty()) return results;
    decoding.advance(std::move(longer), parents);
  }
}

}  // namespace

Generated generate(LanguageModel& model, const Tokens& prompts, const GenerationConfig& config,
                   const GenerationOptions& options) {
  if (!config.stop_strings.empty() && config.token_texts.empty()) {
    throw std::invalid_argument(
        "the generation config has stop_strings, so it needs token_texts too");
  }
  const torch::NoGradGuard no_grad;
  // cuDNN's attention builds a plan for each new length, which here is each token.
  const auto restore = c10::make_scope_exit([was_on = at::globalContext().userEnabledCuDNNSDP()] {
    at::globalContext().setSDPUseCuDNN(was_on);
  });
  at::globalContext().setSDPUseCuDNN(false);
  Decoding decoding(model, prompts, config, options);
  std::vector<TokenList> rows = config.num_beams > 1 ? search_beams(decoding, config)
                                                     : choose_one_by_one(decoding, config, options);

  std::size_t longest = 0;
  for (const TokenList& row : rows) longest = std::max(longest, row.size());
  TokenList padded;
  for (const TokenList& row : rows) {
    padded.insert(padded.end(), row.begin(), row.end());
    padded.insert(padded.end(), longest - row.size(), config.filler());
  }
  const std::int64_t count = std::ssize(rows);
  const Tensor start = config.start_token
                           ? torch::full({count, 1}, *config.start_token, torch::kLong)
                           : prompts.ids.cpu();
  return {torch::cat({start, at::tensor(padded).view({count, -1})}, 1), std::move(rows)};
}

}  // namespace muster::models
