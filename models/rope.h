#pragma once

#include <torch/types.h>

#include "models/config_reader.h"

namespace muster::models {

enum class RopeType : std::uint8_t { kDefault, kLinear, kLlama3, kYarn };

/// Transformers' settings for rotary position embeddings, with its defaults.
struct RopeConfig {
  RopeType type = RopeType::kDefault;
  double theta = 10000;
  double factor = 1;
  double original_max_positions = 2048;
  /// For `kLlama3`.
  double low_freq_factor = 1;
  double high_freq_factor = 4;
  /// For `kYarn`.
  double beta_fast = 32;
  double beta_slow = 1;
  bool truncate = true;
  double attention_factor = 1;

  /// From a model's whole config, in the form of Transformers 4 or 5.
  static RopeConfig read_from(const ConfigReader& model);

  /// How far the scaling makes the original positions reach.
  std::int64_t stretched_positions() const;
};

/// Turns queries and keys by angles that grow with their positions.
class Rotation {
 public:
  /// `positions` is [rows or 1, length], and `width` that of a head.
  Rotation(const RopeConfig& config, std::int64_t width, const torch::Tensor& positions);

  /// `x` is [rows, heads, length, width].
  torch::Tensor apply(const torch::Tensor& x) const;

 private:
  torch::Tensor cos_;
  torch::Tensor sin_;
};

}  // namespace muster::models
