// The parts of the training toolkit that need no other rank.

#include <muster/muster.h>

#include "tests/support/matchers.h"
#include "tests/support/tensors.h"

namespace muster::test {
namespace {

using torch::Tensor;

TEST(ActivationCheckpoint, KeepsNoActivation) {
  const Tensor x = torch::randn({4}, torch::requires_grad());
  std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> inner;
  const auto block = [&](const Tensor& input) {
    const Tensor hidden = input.exp();
    inner = hidden.storage().getWeakStorageImpl();
    return hidden.sin();
  };
  const auto is_kept = [&] { return inner && !inner->expired(); };
  const Tensor plain = block(x);
  EXPECT_TRUE(is_kept());
  const Tensor result = checkpoint(block, x);
  EXPECT_FALSE(is_kept());
  result.sum().backward();
  EXPECT_TRUE(same(x.grad(), torch::autograd::grad({plain.sum()}, {x}).front()));
}

TEST(ActivationCheckpoint, TakesAndGivesSeveralTensorsAndOtherValues) {
  const Tensor a = torch::tensor({2.0}, torch::requires_grad());
  const Tensor b = torch::tensor({3.0}, torch::requires_grad());
  const auto block = [](const std::vector<Tensor>& pair, const Tensor& absent,
                        const std::optional<Tensor>& ids, int power) {
    EXPECT_FALSE(absent.defined());
    return std::tuple(pair[0].pow(power) * pair[1], Tensor(), ids.value_or(Tensor()) + 1, pair[1],
                      std::string("text"));
  };
  auto [product, nothing, ids, passed, text] =
      checkpoint(block, std::vector{a, b}, Tensor(), std::optional(torch::tensor({4})), 3);
  EXPECT_FALSE(nothing.defined());
  EXPECT_EQ(ids.item<int>(), 5);
  EXPECT_EQ(text, "text");
  (product.mul_(2) + passed).backward();
  EXPECT_EQ(a.grad().item<double>(), 72);
  EXPECT_EQ(b.grad().item<double>(), 17);
}

TEST(ActivationCheckpoint, AModulesStatisticsChangeOnce) {
  torch::nn::BatchNorm1d plain(3);
  const torch::nn::BatchNorm1d norm(3);
  const Tensor x = torch::randn({5, 3});
  plain(x).exp().sum().backward();
  checkpoint(norm, x).exp().sum().backward();
  expect_close(state_of(*norm), state_of(*plain), 0);
  EXPECT_TRUE(same(norm->weight.grad(), plain->weight.grad()));
}

std::vector<double> rates_of(const WarmupOptions& options, int steps) {
  torch::optim::SGD sgd({torch::zeros({1})}, 2);
  sgd.add_param_group({{torch::zeros({1})}, std::make_unique<torch::optim::SGDOptions>(4)});
  WarmupLR scheduler(sgd, options);
  std::vector<double> rates;
  for (; steps > 0; --steps, scheduler.step()) {
    rates.push_back(sgd.param_groups()[0].options().get_lr());
    EXPECT_EQ(sgd.param_groups()[1].options().get_lr(), 2 * rates.back());
  }
  return rates;
}

TEST(Schedulers, WarmUpAndDecay) {
  const auto near = [](const std::vector<double>& rates) {
    return testing::Pointwise(testing::DoubleNear(1e-12), rates);
  };
  EXPECT_THAT(rates_of({.warmup_steps = 2}, 4), near({0, 1, 2, 2}));
  EXPECT_THAT(rates_of({.decay = Decay::kLinear, .total_steps = 2, .final_ratio = 0.5}, 4),
              near({2, 1.5, 1, 1}));
  EXPECT_THAT(rates_of({.warmup_steps = 1, .decay = Decay::kCosine, .total_steps = 4}, 6),
              near({0, 2, 1.5, 0.5, 0, 0}));
  EXPECT_THAT([] { rates_of({.decay = Decay::kCosine}, 1); }, fails_with("total_steps is 0"));
  EXPECT_THAT([] { rates_of({.warmup_steps = -1}, 1); }, fails_with("warmup_steps is -1"));
  EXPECT_THAT([] { rates_of({.final_ratio = 0.1}, 1); }, fails_with("without a decay"));
}

TEST(Schedulers, LibTorchsOwnFollowTheOptimizer) {
  Accelerator accelerator;
  const torch::nn::Linear model(2, 2);
  torch::optim::SGD sgd(model->parameters(), 1);
  Optimizer optimizer = accelerator.prepare(model, sgd);
  const auto rate = [&] { return sgd.param_groups().front().options().get_lr(); };
  torch::optim::StepLR halving(sgd, 1, 0.5);
  Scheduler scheduler = accelerator.prepare(halving, optimizer);
  for (int step = 0; step < 3; ++step) {
    optimizer.step();
    scheduler.step();
    scheduler.step();
  }
  // Each call counts, and LibTorch's first leaves the rate as it is.
  EXPECT_EQ(rate(), 1.0 / 32);

  torch::optim::ReduceLROnPlateauScheduler plateau(
      sgd, torch::optim::ReduceLROnPlateauScheduler::min, 0.5, 0);
  PlateauScheduler prepared = accelerator.prepare(plateau);
  prepared.step(1);
  prepared.step(2);
  EXPECT_EQ(rate(), 1.0 / 64);
}

}  // namespace
}  // namespace muster::test
