// Where the tutorial starts: one process, and LibTorch alone.

#include <iostream>

#include "apps/examples/digits.h"

int main() {  // NOLINT(bugprone-exception-escape)
  torch::manual_seed(0);
  auto net = make_net();
  torch::optim::Adam optimizer(net->parameters(), 0.002);
  using torch::data::samplers::SequentialSampler;
  const torch::data::transforms::Stack<> stack;
  auto train = torch::data::make_data_loader<SequentialSampler>(Digits(2048, 1).map(stack), 64);
  auto test = torch::data::make_data_loader(Digits(1000, 2).map(stack), 64);

  for (int epoch = 1; epoch <= 4; ++epoch) {
    for (auto& batch : *train) {
      optimizer.zero_grad();
      torch::nn::functional::cross_entropy(net->forward(batch.data), batch.target).backward();
      optimizer.step();
    }

    const torch::NoGradGuard no_grad;
    int right = 0;
    for (auto& batch : *test) {
      const torch::Tensor hits = net->forward(batch.data).argmax(1).eq(batch.target);
      right += hits.sum().item<int>();
    }
    std::cout << "epoch " << epoch << ": " << right << " of 1000 are right\n";
  }
  torch::save(net, "digits.pt");
}
