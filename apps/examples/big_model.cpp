// Runs a model of 134 MB with 40 MB for its weights. The rest is read from the checkpoint on use.

#include <muster/muster.h>
#include <torch/torch.h>

#include <iostream>

namespace {

constexpr std::int64_t kWidth = 1024;

torch::nn::Sequential make_model() {
  torch::nn::Sequential layers;
  for (int i = 0; i < 32; ++i) layers->push_back(torch::nn::Linear(kWidth, kWidth));
  return layers;
}

torch::Tensor run_from_checkpoint(const torch::Tensor& input) {
  auto model = muster::init_empty_weights(make_model);
  const auto map = muster::make_device_map(model, "auto", {.max_memory = {{"cpu", 40'000'000}}});
  std::cout << muster::describe_plan(model, map);
  muster::load_checkpoint_and_dispatch(model, map, {.weights = "big-model/"});

  model->eval();
  const torch::NoGradGuard no_grad;
  return model->forward(input);
}

/// Stands in for a download. Returns what the model makes of `input` when it is all in memory.
torch::Tensor write_checkpoint(const torch::Tensor& input) {
  auto model = make_model();
  muster::Accelerator().save_model(model, "big-model/");
  return model->forward(input).detach();
}

}  // namespace

int main() {
  return muster::run([] {
    const torch::Tensor input = torch::randn({4, kWidth});
    const torch::Tensor expected = write_checkpoint(input);
    const torch::Tensor difference = run_from_checkpoint(input) - expected;
    std::cout << "largest difference: " << difference.abs().max().item<double>() << '\n';
  });
}
