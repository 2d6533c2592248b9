#pragma once

#include <muster/options.h>

#include <muster/quantize.h>
#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "apps/common/data_flags.h"

namespace muster::infer {

struct Arguments {
  std::filesystem::path model;
  /// For a model file, in place of its own.
  std::filesystem::path weights;
  std::filesystem::path adapter;
  std::filesystem::path input;
  std::vector<std::string> prompts;
  std::filesystem::path prompts_file;
  apps::DataFlags data_flags;
  std::filesystem::path output;
  std::filesystem::path metrics;
  /// Empty: all of a rank's rows at once, or some if they are texts.
  std::optional<std::int64_t> batch_size;
  /// Only for a folder. Empty: float32.
  std::optional<c10::ScalarType> dtype;
  std::optional<Quantization> quantize;
  bool keep_noise = false;
  LoadMode load_mode = LoadMode::kAuto;

  /// These win over the folder's generation config, whose keys they are named after.
  std::optional<bool> do_sample;
  std::map<std::string, double> generation;
  std::optional<std::string> early_stopping;
  std::vector<std::string> stop_strings;
  std::uint64_t seed = 0;

  /// Empty: the launcher's settings say where the model goes.
  std::optional<std::string> device_map;
  std::string max_memory;
  std::optional<std::vector<std::string>> no_split_classes;
  std::filesystem::path offload_folder;
  bool offload_buffers = false;
  bool no_pin_memory = false;
  /// `table` or `json`.
  std::optional<std::string> print_plan;

  bool has_text() const { return !prompts.empty() || !prompts_file.empty(); }
  bool has_input() const { return has_text() || !input.empty(); }
  bool has_length() const {
    return generation.contains("max_new_tokens") || generation.contains("max_length");
  }
  /// Or else it is one forward pass.
  bool generates() const { return has_text() || has_length(); }
  bool prints_text() const { return has_text() && output.empty(); }
};

/// Empty if the arguments only asked for help, which has then been printed.
std::optional<Arguments> parse_arguments(const std::vector<std::string>& words);

}  // namespace muster::infer
