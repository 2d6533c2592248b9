#include "tests/ranks/toolkit.h"

namespace muster::test {
namespace {

using ToolkitRecomputation = ToolkitTest;

/// Block 1 is used twice, and the last one reaches a tensor that it was not given.
template <typename Run>
Tensor noisy_loss(Net& net, int rank, int step, const Run& run) {
  torch::manual_seed((std::uint64_t{10} * step) + rank);
  const auto block = [&](const Tensor& x, std::size_t index) {
    return torch::dropout(net.apply_block(index, x), 0.3, /*train=*/true);
  };
  Tensor x = input(rank, step);
  for (const std::size_t index : {0, 1, 2, 1}) x = run(block, x, index);
  x = run([&net, x](const Tensor& y) { return net.apply_block(3, y) * x; }, x);
  return net.loss(x.to(torch::kFloat), "a", {}).to(torch::kFloat);
}

TEST_P(ToolkitRecomputation, GivesTheGradientsAndTheRandomStateOfAPlainPass) {
  const auto directly = [](const auto& block, const auto&... arguments) {
    return block(arguments...);
  };
  const auto checkpointed = [](const auto& block, const auto&... arguments) {
    return checkpoint(block, arguments...);
  };
  Twins<Net> twins(accelerator);
  for (int step = 0; step < 3; ++step) {
    Tensor next;
    for (int r = 0; r < ranks; ++r) {
      (noisy_loss(*twins.plain, r, step, directly) / ranks).backward();
      if (r == rank) next = torch::rand({3}, device());
    }
    twins.step_plain();
    accelerator.backward(noisy_loss(*twins.model, rank, step, checkpointed));
    EXPECT_TRUE(same(torch::rand({3}, device()), next));
    twins.step();
  }
  twins.expect_equal();
}

TEST_P(ToolkitRecomputation, FollowsTheSwitchAndKeepsAutocast) {
  for (const bool is_on : {false, true}) {
    settings.activation_checkpointing = is_on;
    renew({.mixed_precision = MixedPrecision::kBf16});
    const Twins<Net> twins(accelerator);
    std::vector<torch::Dtype> calls;
    const auto block = [&](const Tensor& x) {
      Tensor y = twins.model->apply_block(0, x);
      calls.push_back(y.scalar_type());
      return y;
    };
    accelerator.backward(maybe_checkpoint(block, input(rank, 0)).sum());
    EXPECT_EQ(calls, std::vector(is_on ? 2 : 1, torch::kBFloat16));
  }
}

TEST_P(ToolkitRecomputation, ABlockFindsItsBuffersAsTheyWere) {
  struct Doubling : Vector {
    Tensor factor = register_buffer("factor", torch::ones({}));
    Tensor cache = register_buffer("cache", torch::ones({2}));

    Tensor forward(const Tensor& x) {
      factor.mul_(2);
      if (cache.numel() < 3) cache.set_data(torch::ones({3}, x.device()));
      return (weight * x * factor.clone()).sum();
    }
  };
  Twins<Doubling> twins(accelerator, unit_sgd());
  const Tensor x = torch::ones({2}, device());
  const Tensor first = checkpoint(twins.model, x);
  accelerator.backward(first + checkpoint(twins.model, x));
  twins.step();
  EXPECT_TRUE(same(twins.model->weight, torch::tensor({-6.0F, -6.0F})));
  EXPECT_EQ(twins.model->factor.item<float>(), 4);
}

INSTANTIATE_TEST_SUITE_P(, ToolkitRecomputation, ToolkitTest::all_strategies(),
                         ToolkitTest::name_of);

}  // namespace
}  // namespace muster::test
