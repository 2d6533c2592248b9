#include <c10/util/ScopeExit.h>
#include <muster/loss.h>
#include <muster/models/label_loss.h>
#include <muster/models/pipelined_model.h>

namespace muster::models {

Layers loss_layers(const std::shared_ptr<LanguageModel>& model) {
  Layers layers{.weigh =
                    [](const TensorMap& inputs) {
                      return inputs.at("labels").ne(kIgnoredLabel).sum().item<double>();
                    },
                .collate = [model](TensorMap rows) { return pack_rows(*model, std::move(rows)); }};
  for (const ModelLayer& layer : model->layers()) {
    const auto run = [model, layer](TensorMap& values) {
      DecoderInput input{.tokens = tokens_of(values)};
      if (model->traits().has_encoder() && !layer.is_of_encoder) {
        input = {.tokens = {decoder_ids_for(values.at("labels"), model->traits())},
                 .encoded = {.mask = input.tokens.mask}};
      }
      layer.run(input, values);
    };
    layers.list.push_back(
        make_layer(layer.name, {layer.modules.begin(), layer.modules.end()}, run));
  }
  layers.list.back().run = [model, run = layers.list.back().run](TensorMap& values) {
    run(values);
    const auto [states, weight] = model->head_operands(values.extract("states").mapped());
    values["loss"] =
        linear_cross_entropy(states, weight, values.at("labels"), {.ignore_index = kIgnoredLabel});
  };
  return layers;
}

PipelinedModel::PipelinedModel(std::shared_ptr<LanguageModel> model)
    : LanguageModel(model->name(), model->traits()), model_(std::move(model)) {}

Pipeline PipelinedModel::prepare(Accelerator& accelerator, const PrepareOptions& options,
                                 const PipelineOptions& pipeline) {
  Layers all = loss_layers(model_);
  const std::vector<ModelLayer> parts = model_->layers();
  for (std::size_t i = 0; i < parts.size(); ++i) {
    all.list[i].run = [this, for_loss = all.list[i].run, layer = parts[i],
                       is_last = i + 1 == parts.size()](TensorMap& values) {
      if (part_ == Part::kAll) {
        for_loss(values);
      } else if (part_ == (layer.is_of_encoder ? Part::kEncoder : Part::kDecoder)) {
        layer.run(*input_, values);
      } else if (part_ == Part::kHead && is_last) {
        values["logits"] = model_->head(values.at("states"));
      }
    };
  }
  return pipeline_.emplace(accelerator.prepare_pipeline(model_, std::move(all), options, pipeline));
}

TensorMap PipelinedModel::run(Part part, const DecoderInput* input, const TensorMap& batch) {
  if (!pipeline_) throw Error("call prepare() on a PipelinedModel before it is used");
  const auto restore = c10::make_scope_exit([&] { part_ = Part::kAll; });
  part_ = part;
  input_ = input;
  return pipeline_->forward(batch, /*is_one_microbatch=*/true);
}

Encoded PipelinedModel::encode(const Tokens& tokens) {
  if (!traits().has_encoder()) return model_->encode(tokens);
  const DecoderInput input{.tokens = tokens};
  return {run(Part::kEncoder, &input, {{"ids", tokens.ids}}).at("encoded"), tokens.mask};
}

torch::Tensor PipelinedModel::decode(const DecoderInput& input) {
  return run(Part::kDecoder, &input, {{"ids", input.tokens.ids}}).at("states");
}

torch::Tensor PipelinedModel::head(const torch::Tensor& states) {
  return run(Part::kHead, nullptr, {{"states", states}}).at("logits");
}

}  // namespace muster::models
