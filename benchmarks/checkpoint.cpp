// One rank of Muster's side of the checkpoint benchmark. It prints the seconds of each operation.

#include <fmt/format.h>
#include <muster/muster.h>
#include <torch/torch.h>

#include <chrono>
#include <thread>

#include "models/gpt2.h"

namespace muster {
namespace {

void measure_checkpoints(const std::filesystem::path& folder, int rounds) {
  Accelerator accelerator;
  auto model = init_empty_weights([] { return models::Gpt2(models::Gpt2Config()); });
  torch::optim::AdamW adamw(model->parameters());
  Optimizer optimizer = accelerator.prepare(model, adamw);
  accelerator.backward(model(torch::zeros({1, 8}, torch::kLong).to(accelerator.device())).mean());
  optimizer.step();
  optimizer.zero_grad();

  const auto seconds = [&](const std::function<void()>& body) {
    accelerator.wait_for_everyone();
    const auto start = std::chrono::steady_clock::now();
    body();
    accelerator.wait_for_everyone();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  };
  for (int round = 0; round < rounds; ++round) {
    const double save = seconds([&] { accelerator.save_state(folder, {.step = 0}); });
    double stall =
        seconds([&] { accelerator.save_state(folder, {.step = 1, .asynchronous = true}); });
    // Training also waits while the written files are published.
    std::this_thread::sleep_for(std::chrono::duration<double>(2 * save));
    stall += seconds([&] { accelerator.wait_for_save(); });
    const double load = seconds([&] { accelerator.load_state(folder); });
    accelerator.wait_for_everyone();
    if (!accelerator.is_main_process()) continue;
    std::filesystem::remove_all(folder);
    fmt::print(R"({{"save": {}, "stall": {}, "load": {}}}{})", save, stall, load, '\n');
  }
}

}  // namespace
}  // namespace muster

int main(int argc, char** argv) {
  return muster::run([&] {
    const std::vector<std::string> words(argv + 1, argv + argc);
    muster::measure_checkpoints(words.at(0), std::stoi(words.at(1)));
  });
}
