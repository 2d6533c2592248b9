#pragma once

#include <muster/accelerator.h>
#include <muster/models/generation.h>

namespace muster::hub {
class ModelFolder;
}  // namespace muster::hub

namespace muster::models {

/// Fill it by field name. Releases may add fields.
struct PretrainedOptions {
  /// In place of all the config's rates.
  std::optional<double> dropout{};
  /// What the model computes in.
  c10::ScalarType dtype = c10::kFloat;
};

/// A Hugging Face folder with GPT-2, Llama, Mistral, Qwen2, Qwen3 or T5.
class Pretrained {
 public:
  /// Collective. Builds the model with empty weights. Only rank 0 needs the files that have them.
  Pretrained(PartialState& job, const std::filesystem::path& folder,
             const PretrainedOptions& options = {});

  /// It is in training mode, and its blocks follow `--activation-checkpointing`.
  const std::shared_ptr<LanguageModel>& model() const { return model_; }
  /// For `prepare` or `load_checkpoint_and_dispatch`. If the folder has no weights, they are new.
  PrepareOptions prepare_options() const;
  /// As the folder says.
  GenerationConfig generation_config() const;
  /// Collective. Writes the model with its config and its tokenizer, for Transformers to load.
  void save(Accelerator& accelerator, const std::filesystem::path& output) const;

 private:
  std::shared_ptr<const hub::ModelFolder> folder_;
  std::shared_ptr<LanguageModel> model_;
};

}  // namespace muster::models
