// The code of the manual's page on pipelines.

#include <muster/muster.h>
#include <torch/torch.h>

namespace {

namespace nn = torch::nn;

constexpr std::int64_t kWidth = 32;

double train_a_sequential(muster::Accelerator& accelerator) {
  const torch::data::datasets::TensorDataset dataset(torch::randn({8192, kWidth}));
  auto loader = accelerator.prepare(dataset, {.batch_size = 32});
  const nn::Sequential model = muster::init_empty_weights([] {
    return nn::Sequential(nn::Linear(kWidth, kWidth), nn::GELU(), nn::Linear(kWidth, kWidth),
                          nn::GELU(), nn::Linear(kWidth, 1));
  });
  const auto loss = [](const auto& output, const auto& target) {
    return torch::mse_loss(output, target);
  };
  auto pipeline = accelerator.prepare_pipeline(model, muster::layers_of(model, loss));
  torch::optim::AdamW adamw(model->parameters(), 3e-3);
  auto optimizer = accelerator.prepare(adamw);
  for (auto& batch : loader) {
    pipeline.step({{"input", batch.data}, {"target", batch.data.mean(1, true)}});
    optimizer.step();
    optimizer.zero_grad();
  }

  const torch::Tensor unseen = torch::eye(kWidth, accelerator.device()).mul(4);
  const torch::Tensor output = pipeline.forward({{"input", unseen}}).at("output");
  return loss(output, unseen.mean(1, true)).item<double>();
}

struct TiedImpl : nn::Module {
  nn::Embedding words = register_module("words", nn::Embedding(100, kWidth));
  nn::Linear block = register_module("block", nn::Linear(kWidth, kWidth));
};
TORCH_MODULE(Tied);

double step_own_layers(muster::Accelerator& accelerator) {
  Tied model;
  muster::Layers layers;
  layers.list = {muster::make_layer("body", {model->words, model->block},
                                    [&](muster::TensorMap& values) {
                                      values["x"] = model->block(model->words(values.at("ids")));
                                    }),
                 muster::make_layer("head", {model->words}, [&](muster::TensorMap& values) {
                   values["loss"] = muster::linear_cross_entropy(
                       values.at("x"), model->words->weight, values.at("labels"));
                 })};
  layers.weigh = [](const muster::TensorMap& inputs) {
    return inputs.at("labels").ge(0).sum().item<double>();
  };
  auto pipeline = accelerator.prepare_pipeline(model, layers, {}, {.cuts = {"head"}});

  const torch::Tensor ids = torch::arange(64, accelerator.device()).view({8, 8});
  return pipeline.step({{"ids", ids}, {"labels", ids + 1}}).item<double>();
}

}  // namespace

int main() {
  return muster::run([] {
    muster::Accelerator accelerator;
    torch::manual_seed(0);
    const double error = train_a_sequential(accelerator);
    accelerator.free_memory();
    accelerator.print(error, " ", step_own_layers(accelerator));
  });
}
