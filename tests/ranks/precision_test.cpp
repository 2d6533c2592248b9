#include <ATen/autocast_mode.h>

#include "tests/ranks/toolkit.h"

namespace muster::test {
namespace {

class ToolkitPrecision : public ToolkitTest {
 protected:
  static Tensor loss_of(Net& net, const Tensor& x) {
    Tensor hidden = x;
    for (const std::size_t index : {0, 1, 2, 1, 3}) hidden = net.apply_block(index, hidden);
    return (hidden.to(torch::kFloat) - 1).square().mean();
  }

  /// LibTorch's own autocast and a scaled loss, by hand.
  void add_plain_gradients(Net& net, int step, torch::Dtype dtype, double scale) const {
    const c10::DeviceType type = device().type();
    at::autocast::set_autocast_dtype(type, dtype);
    at::autocast::set_autocast_cache_enabled(false);
    for (int r = 0; r < ranks; ++r) {
      at::autocast::set_autocast_enabled(type, true);
      const Tensor loss = loss_of(net, input(r, step));
      at::autocast::set_autocast_enabled(type, false);
      (loss * scale).backward();
    }
    for (const Tensor& parameter : net.parameters()) {
      if (parameter.grad().defined()) parameter.grad().div_(scale * ranks);
    }
  }
};

TEST_P(ToolkitPrecision, EachStepIsThatOfLibTorchsAutocast) {
  for (const torch::Dtype dtype : {torch::kBFloat16, torch::kHalf}) {
    const bool is_fp16 = dtype == torch::kHalf;
    renew({.mixed_precision = is_fp16 ? MixedPrecision::kFp16 : MixedPrecision::kBf16});
    Twins<Net> twins(accelerator);
    EXPECT_EQ(accelerator.loss_scale(), is_fp16 ? 65536 : 1);
    for (int step = 0; step < 3; ++step) {
      EXPECT_EQ(twins.model->apply_block(0, input(rank, 0)).dtype(), dtype);
      accelerator.backward(loss_of(*twins.model, input(rank, step)));
      twins.step();
      add_plain_gradients(*twins.plain, step, dtype, is_fp16 ? 65536 : 1);
      twins.step_plain();
      twins.expect_equal(1e-6);
      // A difference in the last bit could round to another half, which would hide real faults.
      const TensorMap weights = state_of(*twins.model);
      for (const auto& item : twins.plain->named_parameters()) {
        item.value().detach().copy_(weights.at(item.key()));
      }
    }
  }
  accelerator.free_memory();
  EXPECT_EQ(reference<Net>()->apply_block(0, input(0, 0)).dtype(), torch::kFloat);
}

TEST_P(ToolkitPrecision, AutocastCanBeLeftToTheProgram) {
  renew({.mixed_precision = MixedPrecision::kBf16, .autocast_after_prepare = false});
  const Twins<Net> twins(accelerator);
  EXPECT_EQ(twins.model->apply_block(0, input(rank, 0)).dtype(), torch::kFloat);
  const Scope scope = accelerator.autocast();
  EXPECT_EQ(twins.model->apply_block(0, input(rank, 0)).dtype(), torch::kBFloat16);
}

TEST_P(ToolkitPrecision, ShardedWeightsLeaveNoCastCopiesInTheGraph) {
  if (!is_sharded()) GTEST_SKIP() << "nothing is sharded";
  renew({.mixed_precision = MixedPrecision::kBf16});
  const Twins<Net> twins(accelerator);
  const Tensor x = input(rank, 0).requires_grad_();
  const Tensor loss = twins.model->loss(x, "a", {0, 2});
  // A kept copy would need no gather.
  const auto tags = collectives_of([&] { accelerator.backward(loss, /*retain_graph=*/true); });
  if (ranks > 1 && GetParam() == "full") {
    EXPECT_THAT(tags, testing::Contains("all-gathering unit 'blocks.0'"));
  }
  Optimizer(twins.optimizer).step();
  EXPECT_THAT([&] { accelerator.backward(loss); },
              fails_with("between a forward pass and its backward"));
}

TEST_P(ToolkitPrecision, AnOverflowOnOneRankSkipsTheStepOnAll) {
  renew({.mixed_precision = MixedPrecision::kFp16,
         .loss_scale = {.initial = 1024, .growth_interval = 2}});
  Twins<Vector> first(accelerator, unit_sgd());
  Twins<Vector> second(accelerator, unit_sgd());
  std::vector<double> scales;
  std::vector<bool> skipped;
  for (int step = 0; step < 4; ++step) {
    const float gradient = step == 1 && rank == ranks - 1 ? 1e36F : -1;
    accelerator.backward(first.model->dot(0, gradient) + second.model->dot(gradient, 0));
    accelerator.clip_grad_value_(first.model->parameters(), 5);
    accelerator.clip_grad_norm_(second.model->parameters(), 5);
    first.step();
    second.step();
    scales.push_back(accelerator.loss_scale());
    skipped.push_back(first.optimizer.step_was_skipped() && second.optimizer.step_was_skipped());
  }
  EXPECT_THAT(scales, testing::ElementsAre(1024, 512, 512, 1024));
  EXPECT_THAT(skipped, testing::ElementsAre(false, true, false, false));
  EXPECT_TRUE(close(first.model->weight, torch::tensor({0.0F, 3.0F}), 1e-6));
  EXPECT_TRUE(close(second.model->weight, torch::tensor({3.0F, 0.0F}), 1e-6));
}

TEST_P(ToolkitPrecision, GradientsThatNoScaleCanSaveEndTheTraining) {
  renew(
      {.mixed_precision = MixedPrecision::kFp16, .loss_scale = {.initial = 1, .backoff = 0x1p-7}});
  Twins<Vector> twins(accelerator, unit_sgd());
  const auto train = [&] {
    accelerator.backward(twins.model->dot(std::numeric_limits<float>::quiet_NaN(), 0));
    twins.step();
  };
  train();
  train();
  EXPECT_THAT(train, fails_with("not finite", "bf16"));
  EXPECT_THAT(
      [] { Accelerator({.mixed_precision = MixedPrecision::kFp16, .loss_scale = {.backoff = 2}}); },
      fails_with("backoff 2"));
}

TEST_P(ToolkitPrecision, TheLosssOwnBackwardMovesTheScaleToo) {
  renew({.mixed_precision = MixedPrecision::kFp16, .loss_scale = {.initial = 8}});
  Twins<Vector> twins(accelerator, unit_sgd());
  for (const double expected : {4, 2}) {
    twins.model->dot(std::numeric_limits<float>::quiet_NaN(), 0).backward();
    twins.step();
    EXPECT_EQ(accelerator.loss_scale(), expected);
  }
}

TEST_P(ToolkitPrecision, AdagradsStateFollowsTheMasterWeights) {
  renew({.mixed_precision = MixedPrecision::kBf16});
  const auto model = seeded<Vector>();
  model->to(torch::kBFloat16);
  torch::optim::Adagrad adagrad(model->parameters(), 1.0);
  Optimizer optimizer = accelerator.prepare(model, adagrad);
  // 256 + 1 is no bfloat16.
  for (const float gradient : {16.0F, 1.0F}) {
    accelerator.backward(model->dot(-gradient, 0));
    optimizer.step();
    optimizer.zero_grad();
  }
  EXPECT_TRUE(close(model->weight, torch::tensor({1 + (1 / std::sqrt(257.0F)), 0.0F}), 1e-6));
}

TEST_P(ToolkitPrecision, GradientsTravelInTheChosenType) {
  // 1 + 2^-9 is a float16, and not a bfloat16.
  constexpr float kFine = 1 + 0x1p-9F;
  for (const torch::Dtype dtype : {torch::kBFloat16, torch::kHalf, torch::kFloat}) {
    renew({.gradient_reduce_dtype = dtype});
    Twins<Vector> twins(accelerator, unit_sgd());
    accelerator.backward(twins.model->dot(-kFine, static_cast<float>(-2 * rank)));
    accelerator.backward(twins.model->dot(0, -1));
    twins.step();
    const bool is_rounded = dtype == torch::kBFloat16 && (ranks > 1 || is_sharded());
    EXPECT_TRUE(close(twins.model->weight,
                      torch::tensor({is_rounded ? 1 : kFine, static_cast<float>(ranks)}), 1e-6));
  }
  EXPECT_THAT([] { Accelerator({.gradient_reduce_dtype = torch::kLong}); },
              fails_with("int64", "bfloat16"));
}

TEST_P(ToolkitPrecision, TrainableHalvesBecomeMasterWeights) {
  renew({.mixed_precision = MixedPrecision::kBf16});
  const auto model = init_empty_weights([] {
    auto net = seeded<Net>();
    net->to(torch::kBFloat16);
    for (const Tensor& parameter : net->block(0).parameters()) parameter.set_requires_grad(false);
    return net;
  });
  torch::optim::SGD sgd(model->parameters(), 1e-5);
  Optimizer optimizer = accelerator.prepare(model, sgd);
  const TensorMap before = state_of(*model);
  accelerator.backward(model->block(2).bias.sum());
  optimizer.step();
  const Tensor start = before.at("blocks.2.bias");
  EXPECT_TRUE(same(start, start.to(torch::kBFloat16).to(torch::kFloat)));
  EXPECT_TRUE(close(model->block(2).bias, start - 1e-5, 1e-7));
  EXPECT_EQ(model->block(0).weight.dtype(), torch::kBFloat16);
}

INSTANTIATE_TEST_SUITE_P(, ToolkitPrecision, ToolkitTest::all_strategies(), ToolkitTest::name_of);

}  // namespace
}  // namespace muster::test
