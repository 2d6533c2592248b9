// NOLINTBEGIN(bugprone-exception-escape)
#include <torch/torch.h>

int main() {
  torch::manual_seed(0);
  torch::data::datasets::TensorDataset dataset(torch::randn({4096, 8}));
  auto loader = torch::data::make_data_loader(
      dataset.map(torch::data::transforms::Stack<torch::data::TensorExample>()), 8);
  auto model = torch::nn::Linear(8, 1);
  torch::optim::SGD optimizer(model->parameters(), 0.1);

  for (auto& batch : *loader) {
    auto loss = torch::mse_loss(model(batch.data), batch.data.sum(1, true));
    loss.backward();
    optimizer.step();
    optimizer.zero_grad();
  }
  torch::save(model, "trained.pt");
}
// NOLINTEND(bugprone-exception-escape)
