#include "models/generation.h"

#include <ATen/Context.h>
#include <c10/util/ScopeExit.h>
#include <fmt/format.h>
#include <torch/utils.h>

#include <random>

#include "models/attention.h"
#include "models/logits_processing.h"

namespace muster::models {

using torch::Tensor;

namespace {

/// Chooses each row's next token.
class Chooser {
 public:
  Chooser(const Tokens& prompts, const GenerationConfig& config, const GenerationOptions& options)
      : config_(config),
        first_row_(options.first_row),
        processor_(config, prompts, options.max_new_tokens) {
    for (std::int64_t row = 0; config.sampling && row < prompts.ids.size(0); ++row) {
      const auto number = static_cast<std::uint64_t>(first_row_ + row);
      std::seed_seq seeds{options.seed, options.seed >> 32U, number, number >> 32U};
      streams_.emplace_back(seeds);
    }
  }

  /// Logits [rows, vocabulary] to ids [rows], on the CPU.
  Tensor choose(const Tensor& logits, const Tensor& has_ended) {
    if (!config_.remove_invalid_values) {
      require_finite(logits, "are not finite; check the weights, or compute in a wider type");
    }
    const Tensor scores = processor_.process(logits);
    const Tensor chosen = config_.sampling ? sample(scores.cpu(), *config_.sampling, has_ended)
                                           : scores.argmax(1).cpu();
    chosen.masked_fill_(has_ended, config_.pad_token.value_or(0));
    processor_.append(chosen);
    return chosen;
  }

 private:
  void require_finite(const Tensor& scores, const char* complaint) const {
    const Tensor broken = scores.amax(1).isfinite().logical_not().cpu();
    if (!broken.any().item<bool>()) return;
    throw std::runtime_error(fmt::format("the logits of row {} {}",
                                         first_row_ + broken.nonzero()[0].item<std::int64_t>(),
                                         complaint));
  }

  Tensor sample(const Tensor& scores, const Sampling& sampling, const Tensor& has_ended) {
    const Tensor open = scores.to(torch::kDouble).masked_fill(has_ended.unsqueeze(1), 0);
    require_finite(open, "leave no token to draw; relax the generation config's bans");
    const auto [sorted, ids] = open.sort(/*stable=*/true, 1, /*descending=*/true);
    const Tensor totals = sampling_chances(sorted, sampling).cumsum(1);
    std::vector<double> draws;
    draws.reserve(streams_.size());
    // The standard's distributions differ between its libraries.
    for (auto& stream : streams_) draws.push_back(static_cast<double>(stream() >> 11U) * 0x1p-53);
    const Tensor point = at::tensor(draws).unsqueeze(1) * totals.slice(1, -1);
    return ids.gather(1, totals.le(point).sum(1, /*keepdim=*/true)).squeeze(1);
  }

  const GenerationConfig& config_;
  std::int64_t first_row_;
  LogitsProcessor processor_;
  std::vector<std::mt19937_64> streams_;
};

/// Feeds a model's decoder, first the prompts and then one token at a time.
class Decoding {
 public:
  Decoding(LanguageModel& model, const Tokens& prompts, const GenerationConfig& config)
      : model_(model), input_{.tokens = prompts, .cache = &cache_} {
    if (model.traits().has_encoder()) {
      input_.encoded = model.encode(prompts);
      input_.tokens = {prompts.ids.new_full({prompts.ids.size(0), 1}, config.start_token.value())};
    } else if (prompts.mask.defined()) {
      input_.positions = (prompts.mask.cumsum(1) - 1).clamp_min(0);
    }
  }
  Decoding(const Decoding&) = delete;
  Decoding& operator=(const Decoding&) = delete;

  const Tensor& ids() const { return input_.tokens.ids; }

  /// [rows, vocabulary].
  Tensor next_logits() {
    const Tensor states = model_.decode(input_);
    if (!input_.positions.defined() || states.size(1) == 1) {
      return model_.head(states.select(1, -1));
    }
    const Tensor columns = torch::arange(states.size(1), ids().options());
    const Tensor last = (input_.tokens.mask * columns).amax(1).view({-1, 1, 1});
    return model_.head(states.gather(1, last.expand({-1, 1, states.size(2)})).squeeze(1));
  }

  void append(const Tensor& chosen) {
    Tokens& tokens = input_.tokens;
    tokens.ids = chosen.unsqueeze(1).to(tokens.ids.device());
    if (!tokens.mask.defined()) return;
    input_.positions = tokens.mask.sum(1, /*keepdim=*/true);
    tokens.mask = torch::constant_pad_nd(tokens.mask, {0, 1}, true);
  }

 private:
  LanguageModel& model_;
  Cache cache_;
  DecoderInput input_;
};

}  // namespace

Generated generate(LanguageModel& model, const Tokens& prompts, const GenerationConfig& config,
                   const GenerationOptions& options) {
  const torch::NoGradGuard no_grad;
  // cuDNN's attention builds a plan for each new length, which here is each token.
  const auto restore = c10::make_scope_exit([was_on = at::globalContext().userEnabledCuDNNSDP()] {
    at::globalContext().setSDPUseCuDNN(was_on);
  });
  at::globalContext().setSDPUseCuDNN(false);
  const std::int64_t rows = prompts.ids.size(0);
  const Tensor end_tokens = at::tensor(config.end_tokens);
  Chooser chooser(prompts, config, options);
  Decoding decoding(model, prompts, config);
  std::vector<Tensor> columns = {decoding.ids().cpu()};
  Tensor has_ended = torch::zeros({rows}, torch::kBool);
  std::int64_t new_tokens = 0;
  for (std::int64_t step = 0, open = rows; step < options.max_new_tokens && open > 0; ++step) {
    const Tensor chosen = chooser.choose(decoding.next_logits(), has_ended);
    decoding.append(chosen);
    columns.push_back(chosen.unsqueeze(1));
    new_tokens += open;
    has_ended.logical_or_(torch::isin(chosen, end_tokens));
    open = rows - has_ended.sum().item<std::int64_t>();
  }
  return {torch::cat(columns, 1), new_tokens};
}

}  // namespace muster::models
