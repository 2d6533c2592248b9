#pragma once

#include <muster/options.h>
#include <muster/partial_state.h>

#include <filesystem>
#include <memory>
#include <string>

#include "apps/models/generation.h"

namespace muster::hub {

struct BuildOptions {
  /// In place of all the config's rates.
  std::optional<double> dropout;
  c10::ScalarType dtype = c10::kFloat;
};

/// A Hugging Face model folder.
class ModelFolder {
 public:
  explicit ModelFolder(std::filesystem::path path);

  /// Such as "GPT-2".
  const std::string& title() const;
  /// True also for weights that cannot be read, so that they give an error and not a fresh model.
  bool has_weights() const;
  /// Collective. A `LanguageModel` or an `ImageClassifier`, with empty weights.
  std::shared_ptr<torch::nn::Module> make_model(PartialState& job,
                                                const BuildOptions& options) const;
  /// For loading the weights into that model.
  PrepareOptions weight_options(LoadMode mode) const;
  models::GenerationConfig generation_config(const models::TextTraits& traits) const;
  /// Writes the config, and copies the tokenizer's files, to go with float32 weights.
  void copy_to(const std::filesystem::path& output, const std::string& class_name) const;

 private:
  struct Family;

  std::filesystem::path path_;
  std::string config_text_;
  const Family* family_;
};

}  // namespace muster::hub
