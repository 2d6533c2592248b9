#include "apps/models/generation.h"

#include <ATen/Context.h>
#include <c10/util/ScopeExit.h>
#include <fmt/format.h>
#include <torch/utils.h>

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>
#include <random>

#include "apps/models/attention.h"
#include "apps/models/config_reader.h"

namespace muster::models {

using torch::Tensor;

namespace {

/// Those that would change even a greedy choice. How to sample is the caller's to say.
void refuse_other_strategies(const ConfigReader& read) {
  for (const char* key : {"num_beams", "num_beam_groups", "num_return_sequences", "guidance_scale",
                          "repetition_penalty", "encoder_repetition_penalty"}) {
    read.require(key, 1);
  }
  for (const char* key : {"min_length", "min_new_tokens", "no_repeat_ngram_size",
                          "encoder_no_repeat_ngram_size", "penalty_alpha"}) {
    read.require(key, 0);
  }
  for (const char* key :
       {"bad_words_ids", "force_words_ids", "constraints", "sequence_bias", "suppress_tokens",
        "begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id", "stop_strings",
        "exponential_decay_length_penalty", "watermarking_config", "dola_layers", "max_time"}) {
    read.require(key, nullptr);
  }
  read.require("token_healing", false);
}

/// Chooses each row's next token.
class Chooser {
 public:
  Chooser(const GenerationOptions& options, std::int64_t rows)
      : sampling_(options.sampling), first_row_(options.first_row) {
    for (std::int64_t row = 0; sampling_ && row < rows; ++row) {
      const auto number = static_cast<std::uint64_t>(first_row_ + row);
      std::seed_seq seeds{sampling_->seed, sampling_->seed >> 32U, number, number >> 32U};
      streams_.emplace_back(seeds);
    }
  }

  /// Logits [rows, vocabulary] to ids [rows], on the CPU.
  Tensor choose(const Tensor& logits) {
    const auto [highest, likeliest] = logits.max(1);
    if (const Tensor broken = highest.isfinite().logical_not().cpu(); broken.any().item<bool>()) {
      throw std::runtime_error(fmt::format(
          "the logits of row {} are not finite; check the weights, or compute in a wider type",
          first_row_ + broken.nonzero()[0].item<std::int64_t>()));
    }
    return sampling_ ? sample(logits.cpu().to(torch::kDouble)) : likeliest.cpu();
  }

 private:
  Tensor sample(const Tensor& logits) {
    const auto [chances, ids] =
        (logits / sampling_->temperature).softmax(1).sort(/*stable=*/true, 1, /*descending=*/true);
    const Tensor totals = chances.cumsum(1);
    const Tensor last_kept =
        totals.lt(sampling_->top_p).sum(1, /*keepdim=*/true).clamp_max(totals.size(1) - 1);
    std::vector<double> draws;
    draws.reserve(streams_.size());
    // The standard's distributions differ between its libraries.
    for (auto& stream : streams_) draws.push_back(static_cast<double>(stream() >> 11U) * 0x1p-53);
    const Tensor point = at::tensor(draws).unsqueeze(1) * totals.gather(1, last_kept);
    return ids.gather(1, totals.le(point).sum(1, /*keepdim=*/true).minimum(last_kept)).squeeze(1);
  }

  std::optional<Sampling> sampling_;
  std::int64_t first_row_;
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

GenerationConfig GenerationConfig::from_json(const nlohmann::json& json, const TextTraits& traits) {
  const ConfigReader read(json);
  refuse_other_strategies(read);
  GenerationConfig config;
  read.tokens("eos_token_id", config.end_tokens);
  // Small models often keep the ids of a large vocabulary, and never make them.
  std::erase_if(config.end_tokens, [&](std::int64_t id) { return id >= traits.vocab_size; });
  if (!config.end_tokens.empty()) config.pad_token = config.end_tokens.front();
  // It has to be a token only if a row can end, and is then fed to the model.
  const auto limit = config.pad_token ? traits.vocab_size : std::numeric_limits<int>::max();
  read.token("pad_token_id", limit, config.pad_token);
  if (traits.has_encoder()) {
    config.start_token = traits.decoder_start_token;
    read.token("decoder_start_token_id", traits.vocab_size, config.start_token);
  }
  return config;
}

Tensor GenerationConfig::mask_for(const Tensor& ids) const {
  if (start_token || !pad_token || std::ranges::count(end_tokens, *pad_token) > 0) return {};
  return ids.ne(*pad_token);
}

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
  Chooser chooser(options, rows);
  Decoding decoding(model, prompts, config);
  std::vector<Tensor> columns = {decoding.ids().cpu()};
  Tensor has_ended = torch::zeros({rows}, torch::kBool);
  std::int64_t new_tokens = 0;
  for (std::int64_t step = 0, open = rows; step < options.max_new_tokens && open > 0; ++step) {
    const Tensor chosen =
        chooser.choose(decoding.next_logits()).masked_fill(has_ended, config.pad_token.value_or(0));
    decoding.append(chosen);
    columns.push_back(chosen.unsqueeze(1));
    new_tokens += open;
    has_ended.logical_or_(torch::isin(chosen, end_tokens));
    open = rows - has_ended.sum().item<std::int64_t>();
  }
  return {torch::cat(columns, 1), new_tokens};
}

}  // namespace muster::models
