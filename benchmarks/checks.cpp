// What the checks against hangs cost in a step of GPT-2 124M: the number of collectives in the
// step, times the duration of one that has no data and so is nothing but its check.

#include <fmt/format.h>
#include <muster/muster.h>
#include <torch/torch.h>

#include <chrono>

#include <muster/models/label_loss.h>
#include "models/gpt2.h"
#include "runtime/ranks/job.h"

namespace muster {
namespace {

class Counting final : public core::Transport {
 public:
  Counting(std::unique_ptr<Transport> inner, int& calls)
      : Transport(inner->world().rank(), inner->world().size(), inner->device()),
        inner_(std::move(inner)),
        calls_(calls) {}

  at::Tensor allocate(std::int64_t count, at::ScalarType dtype) override {
    return inner_->allocate(count, dtype);
  }
  core::Work start(const core::Members& members, core::Collective op) override {
    ++calls_;
    return inner_->start(members, std::move(op));
  }
  void leave() override { inner_->leave(); }

 private:
  std::unique_ptr<Transport> inner_;
  int& calls_;
};

double mean_seconds(int rounds, const std::function<void()>& body) {
  const auto start = std::chrono::steady_clock::now();
  for (int round = 0; round < rounds; ++round) body();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / rounds;
}

void measure(const std::string& label) {
  constexpr int kSteps = 3;
  static int calls = 0;
  detail::Job::of_this_process([](const Settings& settings, const core::Membership& membership) {
    return std::make_unique<Counting>(detail::Job::connect_as_set(settings, membership), calls);
  });
  Accelerator accelerator;
  auto model = init_empty_weights([] {
    return models::Gpt2(models::Gpt2Config{.resid_pdrop = 0, .embd_pdrop = 0, .attn_pdrop = 0});
  });
  torch::optim::AdamW adamw(model->parameters());
  Optimizer optimizer = accelerator.prepare(model, adamw);
  const torch::Tensor ids = torch::randint(50257, {2, 128}).to(accelerator.device());
  const auto step = [&] {
    accelerator.backward(models::label_loss(*model, {.ids = ids}, models::next_labels(ids)));
    optimizer.step();
    optimizer.zero_grad();
  };
  mean_seconds(2, step);
  calls = 0;
  const double step_seconds = mean_seconds(kSteps, step);
  const int calls_per_step = calls / kSteps;
  accelerator.wait_for_everyone();
  const double check_seconds = mean_seconds(5000, [&] { accelerator.wait_for_everyone(); });
  if (!accelerator.is_main_process()) return;
  fmt::print("| {} | {} | {:.0f} | {:.3f}% |\n", label, calls_per_step, check_seconds * 1e6,
             100 * calls_per_step * check_seconds / step_seconds);
}

}  // namespace
}  // namespace muster

int main(int argc, char** argv) {
  return muster::run([&] { muster::measure(argc > 1 ? argv[1] : ""); });
}
