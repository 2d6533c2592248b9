// Where the tutorial ends: digits_plain.cpp on any number of ranks. Give it the number of epochs.

#include "apps/examples/digits.h"

#include <muster/muster.h>

namespace {

void train_digits(std::uint64_t epochs) {
  muster::Accelerator accelerator;

  torch::manual_seed(0);
  auto net = make_net();
  torch::optim::Adam adam(net->parameters(), 0.002);
  auto optimizer = accelerator.prepare(net, adam);

  auto train = accelerator.prepare(Digits(2048, 1), {.batch_size = 64, .split_batches = true});
  auto test = accelerator.prepare(Digits(1000, 2), {.batch_size = 64, .split_batches = true});

  accelerator.load_state_if_any("checkpoints");
  while (train.epoch() < epochs) {
    for (auto& batch : train) {
      optimizer.zero_grad();
      torch::nn::functional::cross_entropy(net->forward(batch.data), batch.target).backward();
      optimizer.step();
    }

    const torch::NoGradGuard no_grad;
    int right = 0;
    for (auto& batch : test) {
      const torch::Tensor hits = net->forward(batch.data).argmax(1).eq(batch.target);
      right += accelerator.gather_for_metrics(hits).sum().item<int>();
    }
    accelerator.print("epoch ", train.epoch(), ": ", right, " of 1000 are right");

    accelerator.save_state("checkpoints", {.total_limit = 2});
  }
  accelerator.save_archive(net, "digits.pt");
}

}  // namespace

int main(int argc, char** argv) {
  return muster::run([&] { train_digits(argc > 1 ? std::stoul(argv[1]) : 4); });
}
