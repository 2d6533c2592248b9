#pragma once

#include <muster/accelerator.h>
#include <muster/models/language_model.h>

namespace muster::models {

/// The layers of `label_loss`, for `Accelerator::prepare_pipeline`. They take what `pack_rows`
/// does.
Layers loss_layers(const std::shared_ptr<LanguageModel>& model);

/// Stands for a model whose layers lie on the ranks of a pipeline, for `logits` and `generate`. Its
/// calls are collective, and give all stages their results.
class PipelinedModel final : public LanguageModel {
 public:
  /// Call `prepare` next.
  explicit PipelinedModel(std::shared_ptr<LanguageModel> model);
  PipelinedModel(const PipelinedModel&) = delete;
  PipelinedModel& operator=(const PipelinedModel&) = delete;

  /// Collective. Prepares the model. The result trains and evaluates it, as one of `loss_layers`
  /// does, for as long as this lives.
  Pipeline prepare(Accelerator& accelerator, const PrepareOptions& options = {},
                   const PipelineOptions& pipeline = {});

  /// As the model's own.
  Encoded encode(const Tokens& tokens) override;
  /// As the model's own.
  torch::Tensor decode(const DecoderInput& input) override;
  /// As the model's own.
  torch::Tensor head(const torch::Tensor& states) override;
  /// The model's own, which only the last stage can compute with.
  HeadOperands head_operands(const torch::Tensor& states) override {
    return model_->head_operands(states);
  }
  /// The model's own.
  std::vector<ModelLayer> layers() override { return model_->layers(); }

 private:
  enum class Part : std::uint8_t { kAll, kEncoder, kDecoder, kHead };

  TensorMap run(Part part, const DecoderInput* input, const TensorMap& batch);

  std::shared_ptr<LanguageModel> model_;
  std::optional<Pipeline> pipeline_;
  // Of the call that is under way.
  Part part_ = Part::kAll;
  const DecoderInput* input_ = nullptr;
};

}  // namespace muster::models
