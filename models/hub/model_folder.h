#pragma once

#include <muster/options.h>
#include <muster/partial_state.h>

#include <filesystem>
#include <memory>
#include <string>

#include "models/generation_config.h"
#include "models/hub/stored_weights.h"

namespace muster::hub {

struct BuildOptions {
  /// In place of all the config's rates.
  std::optional<double> dropout;
  c10::ScalarType dtype = c10::kFloat;
};

/// What the config of a saved model has to say about it.
struct SavedModel {
  std::string class_name;
  c10::ScalarType dtype = c10::kFloat;
  bool is_byte_level = false;
};

/// A Hugging Face model folder.
class ModelFolder {
 public:
  /// Collective. Only rank 0 needs the weights.
  ModelFolder(PartialState& job, std::filesystem::path path);

  /// The folder's `model_type`, if that is none of the models here.
  static std::optional<std::string> foreign_type(const std::filesystem::path& path);

  const std::filesystem::path& path() const { return path_; }
  /// Such as "GPT-2".
  const std::string& title() const;
  const StoredWeights& weights() const { return weights_; }
  /// Whether its tokens are bytes. It has no tokenizer, and either no weights yet, or 256 tokens,
  /// or a config that says so.
  bool is_byte_level() const { return is_byte_level_; }
  /// The config as JSON, without the keys that change nothing in training.
  std::string settings() const;

  /// A `LanguageModel` or an `ImageClassifier`, with empty weights.
  std::shared_ptr<torch::nn::Module> make_model(const BuildOptions& options) const;
  /// Throws for any other. Its blocks follow `--activation-checkpointing`.
  std::shared_ptr<models::LanguageModel> make_language_model(const BuildOptions& options) const;
  /// For loading the weights into that model.
  PrepareOptions weight_options(LoadMode mode) const;
  /// The same if there are any, with what tensor parallelism needs to know of it.
  PrepareOptions prepare_options(const models::LanguageModel& model, LoadMode mode) const;
  /// The keys of `overrides` win over the folder's. Unless that samples, those of `defaults` win
  /// over Transformers' defaults.
  models::GenerationConfig generation_config(const models::TextTraits& traits,
                                             const nlohmann::json& defaults,
                                             const nlohmann::json& overrides) const;
  /// Makes `output` the folder of that model, all but for the weights. Returns the files of an
  /// earlier model that it removed.
  std::vector<std::filesystem::path> copy_to(const std::filesystem::path& output,
                                             const SavedModel& model) const;

 private:
  struct Family;

  /// With what the weights put right.
  nlohmann::json config() const;

  std::filesystem::path path_;
  std::string config_text_;
  const Family* family_;
  StoredWeights weights_;
  bool is_byte_level_ = false;
};

/// What `ModelFolder::copy_to` does, for a model of any type and with the config in another folder.
std::vector<std::filesystem::path> copy_foreign_model(const std::filesystem::path& input,
                                                      const std::filesystem::path& config_folder,
                                                      const std::filesystem::path& output,
                                                      c10::ScalarType dtype);

}  // namespace muster::hub
