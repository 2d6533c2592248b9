#include "models/decoding.h"

#include <fmt/format.h>

#include <algorithm>

namespace muster::models {

using torch::Tensor;

Decoding::Decoding(LanguageModel& model, const Tokens& prompts, const GenerationConfig& config,
                   const GenerationOptions& options)
    : model_(model),
      config_(config),
      first_row_(options.first_row),
      sequences_(start_sequences(prompts, config, options.ignores_padding)),
      input_{.tokens = prompts, .cache = &cache_} {
  const torch::Tensor lengths = prompts.mask.defined() ? prompts.mask.sum(1).cpu() : Tensor();
  for (Sequence& sequence : sequences_) {
    const std::uint64_t number = first_row_ + sequence.row;
    if (const auto positions = model.traits().max_positions) {
      const std::int64_t read =
          lengths.defined() ? lengths[static_cast<std::int64_t>(sequence.row)].item<std::int64_t>()
                            : prompts.ids.size(1);
      // The last token is never read.
      sequence.max_new_tokens = std::min(sequence.max_new_tokens, *positions - read + 1);
    }
    if (sequence.max_new_tokens < 1) {
      throw std::invalid_argument(
          fmt::format("row {} has {} tokens, which leaves no room below its max_length; raise that",
                      number, sequence.tokens.size()));
    }
    std::seed_seq seeds{options.seed, options.seed >> 32U, number, number >> 32U};
    if (config.sampling) streams_.emplace_back(seeds);
  }
  if (model.traits().has_encoder()) {
    input_.encoded = model.encode(prompts);
    input_.tokens = {prompts.ids.new_full({prompts.ids.size(0), 1}, config.start_token.value())};
  } else if (prompts.mask.defined()) {
    input_.positions = (prompts.mask.cumsum(1) - 1).clamp_min(0);
  }
}

Tensor Decoding::next_logits() {
  Tensor states = model_.decode(input_);
  cache_.advance(input_.tokens.ids.size(1));
  if (input_.positions.defined() && states.size(1) > 1) {
    const Tensor columns = torch::arange(states.size(1), input_.tokens.ids.options());
    const Tensor last = (input_.tokens.mask * columns).amax(1).view({-1, 1, 1});
    states = states.gather(1, last.expand({-1, 1, states.size(2)}));
  }
  Tensor logits = model_.head(states.select(1, -1));
  if (!config_.remove_invalid_values) {
    require_finite(logits, "are not finite; check the weights, or compute in a wider type");
  }
  return logits;
}

void Decoding::advance(std::vector<Sequence> longer, const std::vector<std::int64_t>& parents) {
  Tokens& tokens = input_.tokens;
  const c10::Device device = tokens.ids.device();
  const bool has_same_rows =
      std::ranges::equal(longer, sequences_, {}, &Sequence::row, &Sequence::row);
  if (!has_same_rows ||
      std::ranges::adjacent_find(parents, std::ranges::greater_equal()) != parents.end()) {
    const Tensor places = at::tensor(parents).to(device);
    cache_.select(places, /*with_encoded=*/!has_same_rows);
    for (Tensor* rows : {&tokens.mask, &input_.encoded.states, &input_.encoded.mask}) {
      if (rows->defined() && !has_same_rows) {
        *rows = rows->index_select(0, places.to(rows->device()));
      }
    }
  }
  sequences_ = std::move(longer);
  TokenList chosen;
  for (const Sequence& sequence : sequences_) chosen.push_back(sequence.tokens.back());
  tokens.ids = at::tensor(chosen).unsqueeze(1).to(device);
  if (!tokens.mask.defined()) return;
  input_.positions = tokens.mask.sum(1, /*keepdim=*/true);
  tokens.mask = torch::constant_pad_nd(tokens.mask, {0, 1}, true);
}

double Decoding::draw(std::size_t row) {
  // The standard's distributions differ between its libraries.
  return static_cast<double>(streams_.at(row)() >> 11U) * 0x1p-53;
}

bool Decoding::is_out_of_time() const {
  return config_.max_time && std::chrono::steady_clock::now() - start_ >
                                 std::chrono::duration<double>(*config_.max_time);
}

void Decoding::require_finite(const Tensor& scores, const char* complaint) const {
  const Tensor broken = scores.amax(1).isfinite().logical_not().cpu();
  if (!broken.any().item<bool>()) return;
  const Sequence& first = sequences_.at(broken.nonzero()[0].item<std::int64_t>());
  throw std::runtime_error(
      fmt::format("the logits of row {} {}", first_row_ + first.row, complaint));
}

}  // namespace muster::models
