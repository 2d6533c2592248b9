#include <muster/muster.h>
#include <torch/torch.h>

int main() {
  return muster::run([] {
    muster::Accelerator accelerator;
    torch::manual_seed(0);
    torch::data::datasets::TensorDataset dataset(torch::randn({4096, 8}));
    auto loader = accelerator.prepare(dataset, {.batch_size = 8, .shuffle = true});
    auto model = muster::init_empty_weights([] { return torch::nn::Linear(8, 1); });
    torch::optim::SGD sgd(model->parameters(), 0.1);
    auto optimizer = accelerator.prepare(model, sgd);

    for (auto& batch : loader) {
      auto loss = torch::mse_loss(model(batch.data), batch.data.sum(1, true));
      accelerator.backward(loss);
      optimizer.step();
      optimizer.zero_grad();
    }
    accelerator.save_model(model, "trained");
  });
}
