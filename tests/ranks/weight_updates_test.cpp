// Clipping and unscaling, which share their passes over the gradients with other work.

#include <fmt/format.h>

#include "tests/ranks/toolkit.h"

namespace muster::test {
namespace {

using ToolkitUpdates = ToolkitTest;

/// What the optimizer sees, from all shards of one replica.
double norm_in(const torch::optim::Optimizer& optimizer, Accelerator& accelerator, int replicas) {
  Tensor squares = torch::zeros({}, torch::kDouble);
  for (const Tensor& tensor : optimizer.param_groups().front().params()) {
    if (tensor.grad().defined()) squares += tensor.grad().cpu().to(torch::kDouble).square().sum();
  }
  return std::sqrt(accelerator.reduce(squares).item<double>() / replicas);
}

TEST_P(ToolkitUpdates, ClippingInTheStepLeavesTheGradientsClipped) {
  if (GetParam() == "ignoring") GTEST_SKIP() << "its replicas overlap";
  constexpr double kLimit = 0.05;
  const auto adamw =
      optimizer_with<torch::optim::AdamW>(torch::optim::AdamWOptions(0.01).eps(1e-2));
  for (const double limit : {kLimit, 1e9}) {
    for (const MakeOptimizer& make : {decaying_sgd(), adamw}) {
      settings.gradient_clipping = limit;
      renew();
      Twins<Net> twins(accelerator, make);
      for (int step = 0; step < 3; ++step) {
        for (int r = 0; r < ranks; ++r) (twins.plain->loss(input(r, step)) / ranks).backward();
        const double norm = nn::utils::clip_grad_norm_(twins.plain->parameters(), limit);
        ASSERT_GT(norm, kLimit);
        twins.step_plain();
        accelerator.backward(twins.model->loss(input(rank, step)));
        twins.optimizer.step();
        EXPECT_NEAR(norm_in(*twins.raw, accelerator, ranks / shard_ranks()), std::min(norm, limit),
                    kTolerance);
        twins.optimizer.zero_grad();
      }
      twins.expect_equal();
    }
  }
}

TEST_P(ToolkitUpdates, ClippingInTheStepFindsAnOverflow) {
  settings.gradient_clipping = 1;
  renew({.mixed_precision = MixedPrecision::kFp16, .loss_scale = {.initial = 1024}});
  Twins<Vector> twins(accelerator, unit_sgd());
  for (const bool overflows : {true, false}) {
    accelerator.backward(twins.model->dot(overflows && rank == ranks - 1 ? 1e36F : -3, -4));
    twins.step();
    EXPECT_EQ(twins.optimizer.step_was_skipped(), overflows);
  }
  EXPECT_EQ(accelerator.loss_scale(), 512);
  EXPECT_TRUE(close(twins.model->weight, torch::tensor({0.6F, 0.8F}), 1e-6));
}

TEST_P(ToolkitUpdates, NeitherAHookNorAGradientShowsTheLossScale) {
  renew({.mixed_precision = MixedPrecision::kFp16, .loss_scale = {.initial = 1024}});
  Twins<Vector> twins(accelerator, unit_sgd());
  const Tensor weight = twins.model->weight;
  accelerator.backward(twins.model->dot(-1, -2));
  Tensor seen;
  const unsigned hook =
      weight.register_hook([&](const Tensor& gradient) { seen = gradient.clone(); });
  accelerator.backward(twins.model->dot(-10, -20));
  EXPECT_TRUE(same(seen, torch::tensor({-10.0F, -20.0F})));
  weight.remove_hook(hook);
  accelerator.backward(twins.model->dot(-100, -200));
  twins.model->dot(-1000, -2000).backward();
  twins.step();
  EXPECT_TRUE(same(weight, torch::tensor({1111.0F, 2222.0F})));
}

TEST_P(ToolkitUpdates, AMeanInFp16DoesNotOverflowWhereItsSumWould) {
  renew({.gradient_reduce_dtype = torch::kHalf});
  Twins<Vector> twins(accelerator, unit_sgd());
  accelerator.backward(twins.model->dot(-49152, 0));
  twins.step();
  EXPECT_TRUE(same(twins.model->weight, torch::tensor({49152.0F, 0.0F})));
}

TEST_P(ToolkitUpdates, GradientsOfSeveralTypesAreClippedTogether) {
  nn::Module model;
  model.register_module("1", nn::Identity());
  std::vector<Tensor> weights;
  for (const torch::Dtype dtype : {torch::kFloat, torch::kDouble, torch::kBFloat16, torch::kHalf}) {
    weights.push_back(model.register_parameter(c10::toString(dtype), torch::zeros({4}, dtype)));
  }
  torch::optim::SGD sgd(model.parameters(), 1);
  Optimizer optimizer = accelerator.prepare(model, sgd);
  Tensor loss = torch::zeros({}, device());
  for (const Tensor& weight : weights) loss = loss - (weight.to(torch::kFloat).sum() * 0x1p14);
  accelerator.backward(loss);
  // The factor, 2^-26, is no fp16 number.
  EXPECT_EQ(accelerator.clip_grad_norm_(model.parameters(), 0x1p-10), 0x1p16);
  optimizer.step();
  for (const Tensor& weight : weights) {
    EXPECT_TRUE(close(weight, torch::full({4}, 0x1p-12, weight.scalar_type()), 1e-12));
  }
}

INSTANTIATE_TEST_SUITE_P(, ToolkitUpdates, ToolkitTest::all_strategies(), ToolkitTest::name_of);

using TrainingNorm = RankTest;

TEST_F(TrainingNorm, KeepsItsDigitsOverMillionsOfElements) {
  if (device() == mock::kDevice) GTEST_SKIP() << "the mock does not add in a tree, as a GPU does";
  constexpr std::int64_t kCount = 4'000'037;
  nn::Module model;
  const Tensor weight = model.register_parameter("weight", torch::zeros({kCount}));
  accelerator.prepare(model);
  accelerator.backward(weight.sum() * 0.3);
  EXPECT_NEAR(accelerator.clip_grad_norm_(model.parameters(), 1) / (0.3 * std::sqrt(kCount)), 1,
              2e-6);
}

TEST_F(TrainingNorm, ServesAsADouble) {
  const auto model = seeded<Vector>();
  accelerator.prepare(model);
  accelerator.backward(model->dot(1.5, 2));
  const auto norm = accelerator.clip_grad_norm_(model->parameters(), 1);
  accelerator.clip_grad_norm_(model->parameters(), 0.5);
  EXPECT_TRUE(norm > 2 && norm < 3.0F && std::isfinite(norm));
  EXPECT_EQ((2 * norm) + (rank < 0 ? 0.0 : norm), 7.5);
  std::ostringstream text;
  text << norm;
  EXPECT_EQ(text.str(), "2.5");
#if FMT_VERSION >= 100000
  EXPECT_EQ(fmt::format("{:.2f}", norm), "2.50");
#endif
#ifdef __cpp_lib_format
  EXPECT_EQ(std::format("{:.2f}", norm), "2.50");
#endif
  const LogValues values = {{"norm", norm}};
  EXPECT_EQ(std::get<double>(values.at("norm").get()), 2.5);
  EXPECT_TRUE(same(norm.tensor(), torch::tensor(2.5, torch::kDouble)));
}

}  // namespace
}  // namespace muster::test
