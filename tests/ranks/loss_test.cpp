#include "models/attention.h"
#include "tests/ranks/toolkit.h"
#include "tests/support/plain_loss.h"

namespace muster::test {
namespace {

/// Its head is the embedding's table, with a bias that lies in another unit.
template <std::int64_t Classes>
struct TiedModel : nn::Module {
  nn::Embedding table = register_module("table", nn::Embedding(Classes, 7));
  nn::Linear first = register_module("0", nn::Linear(7, 40));
  nn::Linear second = register_module("1", nn::Linear(40, 7));
  nn::LayerNorm head = register_module("head", nn::LayerNorm(std::vector{Classes}));

  /// The first `counted` of the labels count.
  Tensor loss(decltype(&plain_loss) function, int seed, std::int64_t rows, std::int64_t counted) {
    const auto random = at::detail::createCPUGenerator(static_cast<std::uint64_t>(seed));
    const Tensor ids = torch::randint(Classes, {2, rows}, random, torch::kLong);
    ids[1].slice(0, counted).fill_(-100);
    const Tensor states = second(first(table(ids[0].to(device()))).tanh());
    const Tensor sum =
        function(states, table->weight, ids[1].to(device()),
                 {.bias = head->bias, .label_smoothing = 0.1, .reduction = LossReduction::kSum});
    return sum / rows;
  }
};

class ToolkitLoss : public ToolkitTest {
 protected:
  /// Rank 0 has no label that counts in the first step, and all of them in the second.
  template <std::int64_t Classes>
  void expect_plain_steps(std::int64_t rows, double tolerance) {
    Twins<TiedModel<Classes>> twins(accelerator);
    for (int step = 0; step < 2; ++step) {
      const auto loss = [&](auto& model, decltype(&plain_loss) function, int r) {
        const std::int64_t counted = step == 0 ? rows * r / ranks : rows / (r + 1);
        return model->loss(function, (10 * step) + r, rows, counted);
      };
      accelerator.backward(loss(twins.model, linear_cross_entropy, rank));
      twins.step();
      for (int r = 0; r < ranks; ++r) {
        const Tensor own = loss(twins.plain, plain_loss, r) / ranks;
        const Scope full_precision = accelerator.autocast(false);
        own.backward();
      }
      twins.step_plain();
    }
    twins.expect_equal(tolerance);
  }
};

TEST_P(ToolkitLoss, TrainsATiedHeadAsThePlainLossDoes) { expect_plain_steps<61>(12, kTolerance); }

TEST_P(ToolkitLoss, FollowsMixedPrecision) {
  for (const MixedPrecision precision : {MixedPrecision::kBf16, MixedPrecision::kFp16}) {
    renew({.mixed_precision = precision, .loss_scale = {.initial = 64}});
    // Weights move by up to 0.05 a step, and bf16 holds 8 bits of that.
    expect_plain_steps<61>(12, 5e-4);
  }
}

TEST_P(ToolkitLoss, RanksMayHaveDifferentNumbersOfChunks) {
  if (GetParam() != "full" || ranks != 2 || !device().is_cpu()) {
    GTEST_SKIP() << "once is enough for so large a table";
  }
  expect_plain_steps<140'001>(150, kTolerance);
}

INSTANTIATE_TEST_SUITE_P(, ToolkitLoss, ToolkitTest::all_strategies(), ToolkitTest::name_of);

using OnDeviceModels = RankTest;

TEST_F(OnDeviceModels, LossesThatAutocastWouldRefuseOrRoundAreTakenInFloat32) {
  Accelerator mixed({.mixed_precision = MixedPrecision::kBf16});
  const Tensor logits = (4 * input(0, 0)).to(torch::kBFloat16);
  const Tensor classes = torch::arange(5, device());
  const Tensor chances = logits.sigmoid().clamp(0.01, 0.99);
  const Tensor truth = torch::ones_like(input(0, 0));
  const Tensor entropy = torch::cross_entropy_loss(logits.to(torch::kFloat), classes);
  const Tensor binary = torch::binary_cross_entropy(chances.to(torch::kFloat), truth);
  const Scope autocast = mixed.autocast();
  EXPECT_TRUE(same(torch::cross_entropy_loss(logits, classes), entropy));
  EXPECT_TRUE(same(nn::BCELoss()(chances, truth), binary));
}

TEST_F(OnDeviceModels, GroupedKeysUnderAMaskGiveTheAttentionOfTheCpu) {
  const auto attend_on = [](c10::Device place) {
    torch::manual_seed(0);
    const auto heads = [&](std::int64_t count) { return torch::randn({2, count, 5, 8}).to(place); };
    const Tensor ids = torch::arange(10).view({2, 5}).to(place);
    const models::CausalMask mask({.tokens = {ids, ids.ne(3)}});
    const Tensor queries = heads(6);
    return mask.attend(queries, {heads(2), heads(2)}, 0.3, 0);
  };
  EXPECT_TRUE(close(attend_on(device()), attend_on(c10::kCPU), kTolerance));
}

}  // namespace
}  // namespace muster::test
