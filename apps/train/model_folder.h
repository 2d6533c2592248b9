#pragma once

#include <filesystem>
#include <string>

#include "apps/models/gpt2_config.h"

namespace muster::train {

/// A Hugging Face model folder, apart from its weights.
class ModelFolder {
 public:
  explicit ModelFolder(std::filesystem::path path);

  const models::Gpt2Config& config() const { return config_; }
  /// True also for weights that cannot be read, so that they give an error and not a fresh model.
  bool has_weights() const;
  /// Writes the config, and copies the tokenizer's files, to go with float32 weights.
  void copy_to(const std::filesystem::path& output) const;

 private:
  std::filesystem::path path_;
  std::string config_text_;
  models::Gpt2Config config_;
};

}  // namespace muster::train
