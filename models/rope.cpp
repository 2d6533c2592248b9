#include "models/rope.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numbers>

namespace muster::models {

using torch::Tensor;

namespace {

constexpr double kTurn = 2 * std::numbers::pi;

RopeType read_rope_type(const ConfigReader& read) {
  const char* key = read.find("rope_type") != nullptr ? "rope_type" : "type";
  std::string name = "default";
  read.text(key, name);
  if (name == "default") return RopeType::kDefault;
  if (name == "linear") return RopeType::kLinear;
  if (name == "llama3") return RopeType::kLlama3;
  if (name == "yarn") return RopeType::kYarn;
  read.refuse(key, "default, linear, llama3 or yarn");
}

void read_needed(const ConfigReader& read, const char* key, double& field) {
  if (read.find(key) == nullptr) read.refuse(key, "given for this type of rope");
  read.positive(key, field);
}

void read_yarn(const ConfigReader& read, RopeConfig& config) {
  read.positive("beta_fast", config.beta_fast);
  read.positive("beta_slow", config.beta_slow);
  read.flag("truncate", config.truncate);
  read.require("mscale_all_dim", 0);
  config.attention_factor = 1 + (0.1 * std::log(std::max(config.factor, 1.0)));
  read.positive("attention_factor", config.attention_factor);
}

/// For each pair of a head's elements, how far its frequency is kept (1) or slowed (0).
Tensor share_kept(const RopeConfig& config, std::int64_t width, const Tensor& frequencies) {
  if (config.type == RopeType::kLinear) return torch::zeros_like(frequencies);
  if (config.type == RopeType::kLlama3) {
    const Tensor turns = frequencies * (config.original_max_positions / kTurn);
    return ((turns - config.low_freq_factor) / (config.high_freq_factor - config.low_freq_factor))
        .clamp(0, 1);
  }
  const auto size = static_cast<double>(width);
  const auto pair_that_makes = [&](double turns) {
    return size * std::log(config.original_max_positions / (turns * kTurn)) /
           (2 * std::log(config.theta));
  };
  double first = pair_that_makes(config.beta_fast);
  double last = pair_that_makes(config.beta_slow);
  first = std::max(config.truncate ? std::floor(first) : first, 0.0);
  last = std::min(config.truncate ? std::ceil(last) : last, size - 1);
  const double span = first == last ? 0.001 : last - first;
  return 1 - ((torch::arange(width / 2, torch::kFloat) - first) / span).clamp(0, 1);
}

/// In float32 like Transformers', because far positions magnify any difference in rounding.
Tensor rope_frequencies(const RopeConfig& config, std::int64_t width) {
  Tensor plain =
      torch::pow(config.theta, torch::arange(0, width, 2, torch::kFloat) / width).reciprocal();
  if (config.type == RopeType::kDefault) return plain;
  const Tensor kept = share_kept(config, width, plain);
  return (plain * kept) + (plain / config.factor * (1 - kept));
}

}  // namespace

RopeConfig RopeConfig::read_from(const ConfigReader& model) {
  RopeConfig config;
  model.positive("rope_theta", config.theta);
  model.positive("max_position_embeddings", config.original_max_positions);
  model.require("partial_rotary_factor", 1);

  const nlohmann::json* old_form = model.find("rope_scaling");
  const char* key = old_form != nullptr && !old_form->empty() ? "rope_scaling" : "rope_parameters";
  const nlohmann::json* settings = model.find(key);
  if (settings == nullptr) return config;
  if (!settings->is_object()) model.refuse(key, "an object, in braces");
  const ConfigReader read(*settings, std::string(key) + ".");
  config.type = read_rope_type(read);
  read.positive("rope_theta", config.theta);
  read.require("partial_rotary_factor", 1);
  read.require("llama_4_scaling_beta", 0);
  read.require("full_attention", nullptr);
  if (config.type == RopeType::kDefault) return config;

  read_needed(read, "factor", config.factor);
  for (const ConfigReader* source : {&read, &model}) {
    source->positive("original_max_position_embeddings", config.original_max_positions);
  }
  if (config.type == RopeType::kYarn) read_yarn(read, config);
  if (config.type == RopeType::kLlama3) {
    read_needed(read, "low_freq_factor", config.low_freq_factor);
    read_needed(read, "high_freq_factor", config.high_freq_factor);
    if (config.high_freq_factor <= config.low_freq_factor) {
      read.refuse("high_freq_factor", "above low_freq_factor");
    }
  }
  return config;
}

std::int64_t RopeConfig::stretched_positions() const {
  const bool stretches = type == RopeType::kLinear || type == RopeType::kYarn;
  return std::llround(std::min(original_max_positions * (stretches ? factor : 1), 0x1p60));
}

Rotation::Rotation(const RopeConfig& config, std::int64_t width, const Tensor& positions) {
  const Tensor half = positions.to(torch::kFloat).unsqueeze(1).unsqueeze(3) *
                      rope_frequencies(config, width).to(positions.device(), /*non_blocking=*/true);
  const Tensor angles = torch::cat({half, half}, 3);
  cos_ = angles.cos() * config.attention_factor;
  sin_ = angles.sin() * config.attention_factor;
}

Tensor Rotation::apply(const Tensor& x) const {
  const std::vector<Tensor> halves = x.chunk(2, 3);
  return (x * cos_.to(x.scalar_type())) +
         (torch::cat({-halves[1], halves[0]}, 3) * sin_.to(x.scalar_type()));
}

}  // namespace muster::models
