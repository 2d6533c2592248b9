#include "models/generation_config.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>

#include "models/config_reader.h"

namespace muster::models {
namespace {

constexpr std::int64_t kMaxBeams = 1024;

void refuse_other_strategies(const ConfigReader& read) {
  read.require("num_beam_groups", 1);
  read.require("num_return_sequences", 1);
  read.require("guidance_scale", 1);
  read.require("token_healing", false);
  for (const char* key : {"force_words_ids", "constraints", "watermarking_config", "dola_layers"}) {
    read.require(key, nullptr);
  }
  std::string cache;
  read.text("cache_implementation", cache);
  if (cache == "quantized") read.require("cache_implementation", nullptr);
}

std::optional<Sampling> read_sampling(const ConfigReader& read) {
  bool samples = false;
  read.flag("do_sample", samples);
  Sampling sampling;
  read.count("top_k", sampling.top_k);
  if (!samples) {
    // Together they ask for contrastive search.
    if (sampling.top_k > 1) read.require("penalty_alpha", 0);
    return std::nullopt;
  }
  read.positive("temperature", sampling.temperature);
  read.fraction("top_p", sampling.top_p);
  read.fraction("min_p", sampling.min_p);
  read.fraction("typical_p", sampling.typical_p);
  read.fraction("epsilon_cutoff", sampling.epsilon_cutoff);
  read.fraction("eta_cutoff", sampling.eta_cutoff);
  read.require("top_h", nullptr);
  return sampling;
}

/// Small models often keep the ids of a large vocabulary, and never make them.
TokenList read_possible_tokens(const ConfigReader& read, const char* key, const TextTraits& model) {
  TokenList tokens;
  read.tokens(key, tokens);
  std::erase_if(tokens, [&](std::int64_t id) { return id >= model.vocab_size; });
  return tokens;
}

TokenList read_forced_tokens(const ConfigReader& read, const char* key, const TextTraits& model) {
  TokenList tokens;
  read.tokens(key, tokens);
  if (tokens != read_possible_tokens(read, key, model)) {
    read.refuse(key, fmt::format("a token id from 0 to {}", model.vocab_size - 1));
  }
  return tokens;
}

bool is_token_list(const nlohmann::json& value, const TextTraits& model) {
  return value.is_array() && !value.empty() &&
         std::ranges::all_of(value, [&](const nlohmann::json& id) {
           return id.is_number_unsigned() &&
                  id.get<double>() < static_cast<double>(model.vocab_size);
         });
}

bool is_pair_with_number(const nlohmann::json& value) {
  return value.is_array() && value.size() == 2 && value.at(1).is_number();
}

void read_biases(const ConfigReader& read, const TextTraits& model, GenerationConfig& config) {
  const auto entries_of = [&](const char* key) {
    const nlohmann::json* list = read.find(key);
    return list != nullptr ? *list : nlohmann::json::array();
  };
  const auto refuse = [&](const char* key, const char* shape) {
    read.refuse(key, fmt::format("like {}, with ids below {}", shape, model.vocab_size));
  };
  for (const nlohmann::json& entry : entries_of("sequence_bias")) {
    if (!is_pair_with_number(entry) || !is_token_list(entry.at(0), model)) {
      refuse("sequence_bias", "[[[id, id], bias]]");
    }
    const auto tokens = entry.at(0).get<TokenList>();
    std::erase_if(config.sequence_bias, [&](const auto& other) { return other.tokens == tokens; });
    config.sequence_bias.push_back({tokens, entry.at(1).get<double>()});
  }
  for (const nlohmann::json& entry : entries_of("bad_words_ids")) {
    if (!is_token_list(entry, model)) refuse("bad_words_ids", "[[id, id], [id]]");
    const auto tokens = entry.get<TokenList>();
    // Transformers does not let them ban the end.
    if (tokens.size() == 1 && std::ranges::count(config.end_tokens, tokens.front()) > 0) continue;
    config.sequence_bias.push_back({tokens, -std::numeric_limits<double>::infinity()});
  }
}

void read_lengths(const ConfigReader& read, GenerationConfig& config) {
  read.count("min_length", config.min_length);
  if (read.find("min_new_tokens") != nullptr) {
    read.count("min_new_tokens", config.min_new_tokens.emplace());
  }
  const char* key = "exponential_decay_length_penalty";
  const nlohmann::json* decay = read.find(key);
  if (decay == nullptr) return;
  if (!is_pair_with_number(*decay) || !decay->at(0).is_number_unsigned()) {
    read.refuse(key, "[start, factor]");
  }
  config.decay_start = static_cast<std::int64_t>(std::min(decay->at(0).get<double>(), 0x1p40));
  config.decay_factor = decay->at(1).get<double>();
}

void read_beams(const ConfigReader& read, GenerationConfig& config) {
  read.size("num_beams", config.num_beams);
  if (config.num_beams > kMaxBeams) read.refuse("num_beams", fmt::format("{} at most", kMaxBeams));
  read.flag("renormalize_logits", config.renormalize_logits);
  if (const nlohmann::json* penalty = read.find("length_penalty")) {
    if (!penalty->is_number()) read.refuse("length_penalty", "a number, without quotes");
    config.length_penalty = penalty->get<double>();
  }
  const nlohmann::json* early = read.find("early_stopping");
  if (early == nullptr || *early == false) return;
  if (*early != true && *early != "never") {
    read.refuse("early_stopping", R"(true, false or "never")");
  }
  config.early_stopping = *early == true ? EarlyStopping::kAtOnce : EarlyStopping::kNever;
}

void read_stops(const ConfigReader& read, GenerationConfig& config) {
  if (read.find("max_new_tokens") != nullptr) {
    read.size("max_new_tokens", config.max_new_tokens.emplace());
  }
  if (read.find("max_length") != nullptr) read.size("max_length", config.max_length.emplace());
  if (read.find("max_time") != nullptr) read.positive("max_time", config.max_time.emplace());
  const nlohmann::json* stops = read.find("stop_strings");
  if (stops == nullptr) return;
  for (const nlohmann::json& stop : *stops) {
    if (!stop.is_string() || stop.get<std::string>().empty()) {
      read.refuse("stop_strings", "a list of texts, none empty");
    }
    config.stop_strings.push_back(stop.get<std::string>());
  }
}

}  // namespace

GenerationConfig read_generation_config(const nlohmann::json& json, const TextTraits& traits) {
  const ConfigReader read(json);
  refuse_other_strategies(read);
  GenerationConfig config;
  config.end_tokens = read_possible_tokens(read, "eos_token_id", traits);
  if (!config.end_tokens.empty()) config.pad_token = config.end_tokens.front();
  // It has to be a token only if a row can end, and is then fed to the model.
  const auto limit = config.pad_token ? traits.vocab_size : std::numeric_limits<int>::max();
  read.token("pad_token_id", limit, config.pad_token);
  if (traits.has_encoder()) {
    config.start_token = traits.decoder_start_token;
    read.token("decoder_start_token_id", traits.vocab_size, config.start_token);
  }
  config.sampling = read_sampling(read);
  read.positive("repetition_penalty", config.repetition_penalty);
  read.positive("encoder_repetition_penalty", config.encoder_repetition_penalty);
  read.count("no_repeat_ngram_size", config.no_repeat_ngram_size);
  read.count("encoder_no_repeat_ngram_size", config.encoder_no_repeat_ngram_size);
  read_lengths(read, config);
  read_beams(read, config);
  read_stops(read, config);
  read_biases(read, traits, config);
  config.suppress_tokens = read_possible_tokens(read, "suppress_tokens", traits);
  config.begin_suppress_tokens = read_possible_tokens(read, "begin_suppress_tokens", traits);
  config.forced_first_tokens = read_forced_tokens(read, "forced_bos_token_id", traits);
  config.forced_last_tokens = read_forced_tokens(read, "forced_eos_token_id", traits);
  read.flag("remove_invalid_values", config.remove_invalid_values);
  return config;
}

torch::Tensor GenerationConfig::mask_for(const torch::Tensor& ids) const {
  if (start_token || !pad_token || std::ranges::count(end_tokens, *pad_token) > 0) return {};
  return ids.ne(*pad_token);
}

std::int64_t GenerationConfig::filler() const {
  // So it is in Transformers.
  if (num_beams > 1 && pad_token == 0 && !end_tokens.empty()) return end_tokens.front();
  return pad_token.value_or(0);
}

std::int64_t GenerationConfig::room_after(std::int64_t prompt_length) const {
  constexpr std::int64_t kDefault = 20;
  return max_new_tokens.value_or(max_length ? *max_length - prompt_length : kDefault);
}

}  // namespace muster::models
