#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace muster::train {

struct Arguments {
  std::filesystem::path model;
  std::filesystem::path data;
  std::filesystem::path metrics;
  std::filesystem::path output;
  /// Empty: one pass over the data.
  std::optional<std::int64_t> steps;
  std::int64_t batch_size = 8;
  std::optional<std::int64_t> seq_len;
  double lr = 1e-4;
  std::optional<double> max_grad_norm;
  std::optional<double> dropout;
  std::uint64_t seed = 0;
  bool shuffle = true;
  std::string load_mode = "auto";
};

/// Empty if the arguments only asked for help, which has then been printed.
std::optional<Arguments> parse_arguments(const std::vector<std::string>& words);

}  // namespace muster::train
