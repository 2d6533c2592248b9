// Weights that FSDP all-gathers in the half type.

#include "core/tensor/operator_call.h"
#include "core/tensor/recast.h"
#include "tests/ranks/toolkit.h"
#include "tests/ranks/tower.h"

namespace muster::test {
namespace {

class ToolkitWeightCasts : public ToolkitTest {
 protected:
  using Loss = std::function<Tensor(Tower& tower, int rank, int step)>;

  void SetUp() override {
    ToolkitTest::SetUp();
    if (IsSkipped() || !is_sharded()) GTEST_SKIP() << "nothing is all-gathered";
    settings.fsdp_min_num_params = Tower::kUnitParameters;
    settings.fsdp_shared_memory = false;
    renew({.mixed_precision = MixedPrecision::kBf16});
  }

  static Tensor usual_loss(Tower& tower, int r, int step) {
    return tower.loss(Tower::input(r, step));
  }

  /// For the plain twin, which has no autocast of its own.
  Tensor under_autocast(const std::function<Tensor()>& compute) {
    const Scope autocast = accelerator.autocast();
    return compute();
  }

  /// One step, beside LibTorch's own autocast on whole float32 weights.
  void expect_plain_step(Twins<Tower>& twins, int step, const Loss& loss = usual_loss) {
    const double scale = accelerator.loss_scale();
    const Tensor own = loss(*twins.model, rank, step);
    accelerator.backward(own);
    twins.step();
    for (int r = 0; r < ranks; ++r) {
      const Tensor expected = under_autocast([&] { return loss(*twins.plain, r, step); });
      if (r == rank) {
        EXPECT_TRUE(same(own, expected));
      }
      (expected * scale).backward();
    }
    for (const Tensor& parameter : twins.plain->parameters()) parameter.grad().div_(scale * ranks);
    twins.step_plain();

    const Scope whole = accelerator.full_weights(twins.model);
    twins.expect_equal(1e-6);
    // A difference in the last bit could round to another half, which would hide real faults.
    const TensorMap weights = state_of(*twins.model);
    for (const auto& item : twins.plain->named_parameters()) {
      item.value().detach().copy_(weights.at(item.key()));
    }
  }

  /// Whether a block's first matrix has no float32 values right after the block has run.
  static bool comes_as_half(Tower& tower, std::size_t block) {
    const torch::NoGradGuard no_grad;
    tower.block(block).forward(Tower::input(0, 0));
    EXPECT_NE(tower.norm_weight(block).const_data_ptr(), nullptr);
    try {
      return tower.weight(block).const_data_ptr() == nullptr;
    } catch (const c10::Error&) {
      return true;
    }
  }
};

TEST_P(ToolkitWeightCasts, StepsAndEvaluationsAreThoseOfLibTorchsAutocast) {
  for (const MixedPrecision precision : {MixedPrecision::kBf16, MixedPrecision::kFp16}) {
    renew({.mixed_precision = precision, .loss_scale = {.initial = 256}});
    Twins<Tower> twins(accelerator);
    EXPECT_FALSE(comes_as_half(*twins.model, 2));
    for (int step = 0; step < 3; ++step) {
      expect_plain_step(twins, step);
      EXPECT_TRUE(comes_as_half(*twins.model, 2));
      const c10::InferenceMode evaluation;
      EXPECT_TRUE(same(usual_loss(*twins.model, rank, 9),
                       under_autocast([&] { return usual_loss(*twins.plain, rank, 9); })));
    }
  }
}

TEST_P(ToolkitWeightCasts, ViewsAndCheckpointedBlocksAreCastAlike) {
  const Loss loss = [](Tower& tower, int r, int step) {
    Tensor x = Tower::input(r, step) * tower.gain;
    for (std::size_t i = 0; i < Tower::kBlocks; ++i) {
      const auto block = [&tower, i](const Tensor& in) {
        const Tensor hidden = tower.block(i).forward(in);
        const Tensor weight = tower.weight(i);
        return in + torch::matmul(hidden, weight.t()) +
               torch::linear(hidden.narrow(1, 0, 7), weight.narrow(1, 3, 7));
      };
      x = i % 2 == 0 ? checkpoint(block, x) : block(x);
    }
    return x.square().mean();
  };
  Twins<Tower> twins(accelerator);
  for (int step = 0; step < 3; ++step) expect_plain_step(twins, step, loss);
  EXPECT_TRUE(comes_as_half(*twins.model, 0));
  EXPECT_TRUE(comes_as_half(*twins.model, 3));
}

TEST_P(ToolkitWeightCasts, AWeightThatIsReadInFloat32AfterAllHasItsValues) {
  const Loss with_penalty = [](Tower& tower, int r, int step) {
    const Tensor usual = usual_loss(tower, r, step);
    return usual + tower.weight(3).square().sum();
  };
  Twins<Tower> twins(accelerator);
  expect_plain_step(twins, 0);
  for (int step = 1; step < 3; ++step) {
    const auto tags = collectives_of([&] { expect_plain_step(twins, step, with_penalty); });
    const auto again = std::ranges::count_if(
        tags, [](const std::string& tag) { return tag.find("again") != std::string::npos; });
    EXPECT_EQ(again, step == 1 && shard_ranks() > 1 ? 1 : 0);
  }
  EXPECT_FALSE(comes_as_half(*twins.model, 3));
  EXPECT_TRUE(comes_as_half(*twins.model, 2));
  EXPECT_TRUE(same(twins.model->weight(2), twins.plain->weight(2)));
}

TEST_P(ToolkitWeightCasts, WhatOneRankReadsInFloat32ComesSoToAll) {
  const Loss loss = [&](Tower& tower, int r, int step) {
    const Tensor usual = usual_loss(tower, r, step);
    // Another rank each time. The root unit may be read anew at any time.
    const Tensor penalty = r == step % ranks ? tower.weight(3).square().sum() : usual * 0;
    return usual + penalty + (step == 2 && r == 0 ? tower.gain.sum() : usual * 0);
  };
  Twins<Tower> twins(accelerator);
  for (int step = 0; step < 3; ++step) expect_plain_step(twins, step, loss);
  EXPECT_TRUE(comes_as_half(*twins.model, 2));
}

TEST_P(ToolkitWeightCasts, ChangesHoldsUnevenRanksAndSavingSeeFloat32) {
  Twins<Tower> twins(accelerator);
  expect_plain_step(twins, 0);
  Tower& model = *twins.model;
  {
    const torch::NoGradGuard no_grad;
    ASSERT_TRUE(comes_as_half(model, 2));
    for (Tower* tower : {&model, twins.plain.get()}) tower->norm_weight(2).mul_(1.001);
    {
      const Scope whole = accelerator.full_weights(model.block(2));
      if (rank == 0) {
        EXPECT_TRUE(same(model.weight(2), twins.plain->weight(2)));
      }
    }
    ASSERT_TRUE(comes_as_half(model, 2));
    accelerator.run_uneven([&] {
      if (rank != ranks - 1) return;
      EXPECT_TRUE(same(model.weight(2), twins.plain->weight(2)));
    });
    ASSERT_TRUE(comes_as_half(model, 0));
    for (Tower* tower : {&model, twins.plain.get()}) tower->weight(0).mul_(1.001);
    ASSERT_TRUE(comes_as_half(model, 2));
  }
  accelerator.save_model(twins.model, folder());
  expect_close(load_tensors(folder()), state_of(*twins.plain), 0);
  expect_plain_step(twins, 1);
  EXPECT_TRUE(comes_as_half(model, 2));
}

TEST_P(ToolkitWeightCasts, ACastThatAnOperatorReturnsHasMemoryOfItsOwn) {
  Twins<Tower> twins(accelerator);
  expect_plain_step(twins, 0);
  const torch::NoGradGuard no_grad;
  const Tensor copy = core::cast_on_use(twins.model->weight(2), torch::kBFloat16);
  {
    const core::NoInterception as_in_the_interceptor;
    core::cast_now(copy);
  }
  EXPECT_TRUE(same(copy, twins.plain->weight(2).to(torch::kBFloat16)));
  copy.zero_();
  const Tensor x = Tower::input(0, 0);
  EXPECT_TRUE(same(twins.model->block(2).forward(x),
                   under_autocast([&] { return twins.plain->block(2).forward(x); })));
}

INSTANTIATE_TEST_SUITE_P(, ToolkitWeightCasts, ToolkitTest::all_strategies(), ToolkitTest::name_of);

}  // namespace
}  // namespace muster::test
