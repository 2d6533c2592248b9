// Plans a LoRA fine-tune of a model of 4 GiB, whose weights are quantised and never exist here.

#include <muster/muster.h>
#include <torch/torch.h>

#include <iostream>

namespace {

constexpr std::int64_t kWidth = 4096;

torch::nn::Sequential make_model() {
  torch::nn::Sequential layers;
  for (int i = 0; i < 64; ++i) layers->push_back(torch::nn::Linear(kWidth, kWidth));
  return layers;
}

}  // namespace

int main() {
  return muster::run([] {
    auto model = muster::init_empty_weights(make_model);
    muster::add_lora(model, {.rank = 8});
    muster::quantize(model, {.type = muster::Quantization::kInt4});

    const muster::TrainingStep step{
        .make_batch =
            [](std::int64_t rows, std::int64_t /*length*/) {
              return muster::TensorMap{{"x", torch::zeros({rows, kWidth})}};
            },
        .loss = [&](const auto& batch) { return model->forward(batch.at("x")).square().mean(); }};
    const auto plans = muster::plan_training(
        model, step,
        {.settings = {{"num_processes", "2"}}, .max_memory = 800 << 20, .global_batch_size = 64});
    for (const std::string& flag : plans.front().flags) std::cout << flag << ' ';

    std::cout << "in batches of " << plans.front().batch_size << '\n';
  });
}
