#include <fmt/ranges.h>

#include <csignal>

#include "core/model/flat_gradients.h"
#include "tests/ranks/toolkit.h"

namespace muster::test {
namespace {

using ToolkitAccumulation = ToolkitTest;
using Rows = torch::data::datasets::TensorDataset;

enum class Clipping : std::uint8_t { kNone, kByNorm, kByValue, kBySetting };

TEST_P(ToolkitAccumulation, EqualsOneLargeBatchWithAnyClipping) {
  constexpr double kLimit = 0.05;
  const std::int64_t global = 2 * std::int64_t{ranks};
  const Tensor rows = torch::randn({5 * global, kWidth}, at::detail::createCPUGenerator(1));
  int round = 0;
  for (const int steps : {1, 3}) {
    for (const Clipping clipping :
         {Clipping::kNone, Clipping::kByNorm, Clipping::kByValue, Clipping::kBySetting}) {
      SCOPED_TRACE(fmt::format("{} steps, clipping {}", steps, static_cast<int>(clipping)));
      settings.gradient_clipping = clipping == Clipping::kBySetting ? kLimit : 0;
      const std::array<std::optional<bool>, 3> each_batch = {std::nullopt, true, false};
      renew({.gradient_accumulation_steps = steps, .sync_each_batch = each_batch.at(round++ % 3)});
      Twins<Net> twins(accelerator);
      // The second epoch starts a window of its own.
      for (const Tensor& window : torch::cat({rows, rows}).split(5 * global)) {
        for (const Tensor& batch : window.split(steps * global)) {
          twins.plain->loss(batch.to(device())).backward();
          if (clipping == Clipping::kByValue) {
            nn::utils::clip_grad_value_(twins.plain->parameters(), kLimit);
          } else if (clipping != Clipping::kNone) {
            ASSERT_GT(nn::utils::clip_grad_norm_(twins.plain->parameters(), kLimit), kLimit);
          }
          twins.step_plain();
        }
      }
      auto loader = accelerator.prepare(Rows(rows), {.batch_size = 2});
      for (int epoch = 0; epoch < 2; ++epoch) {
        for (auto& batch : loader) {
          const Scope scope = accelerator.accumulate();
          accelerator.backward(twins.model->loss(batch.data));
          if (clipping == Clipping::kByNorm) {
            accelerator.clip_grad_norm_(twins.model->parameters(), kLimit);
          }
          if (clipping == Clipping::kByValue) {
            accelerator.clip_grad_value_(twins.model->parameters(), kLimit);
          }
          twins.step();
        }
      }
      EXPECT_EQ(twins.optimizer.steps(), steps == 1 ? 10U : 4U);
      twins.expect_equal();
    }
  }
}

TEST_P(ToolkitAccumulation, TheLastShortWindowHasItsTrueWeight) {
  renew({.gradient_accumulation_steps = 4});
  Twins<Vector> twins(accelerator, unit_sgd());
  std::vector<float> weights;
  for ([[maybe_unused]] auto& batch :
       accelerator.prepare(Rows(torch::zeros({5 * std::int64_t{ranks}})))) {
    const Scope scope = accelerator.accumulate();
    accelerator.backward(twins.model->dot(-1, 0));
    twins.step();
    weights.push_back(twins.model->weight[0].item<float>());
  }
  EXPECT_THAT(weights, testing::Pointwise(testing::FloatEq(), std::vector<float>{0, 0, 0, 1, 2}));
}

TEST_P(ToolkitAccumulation, BatchesCountByTheirTokensOnOneRankOrOnSeveral) {
  constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
  renew({.gradient_accumulation_steps = 3});
  for (const int second_rank : {0, ranks - 1}) {
    Twins<Vector> twins(accelerator, unit_sgd());
    const auto add = [&](int owner, double tokens, float gradient) {
      // The mean over no tokens is no number.
      const Scope scope = accelerator.accumulate(rank == owner ? tokens : 0);
      accelerator.backward(twins.model->dot(rank == owner ? gradient : kNan, 0));
      twins.step();
    };
    add(-1, 0, 0);
    add(0, 1, -1);
    add(second_rank, 9, -3);
    EXPECT_TRUE(close(twins.model->weight, torch::tensor({2.8F, 0.0F}), 1e-6));
    accelerator.free_memory();
  }
}

TEST_P(ToolkitAccumulation, ClearingFirstAndTheLossesOwnBackwardGiveTheSame) {
  renew({.gradient_accumulation_steps = 3});
  Twins<Net> twins(accelerator);
  for (int batch = 0; batch < 8; ++batch) {
    const int in_window = batch < 6 ? 3 : 2;
    for (int r = 0; r < ranks; ++r) {
      (twins.plain->loss(input(r, batch)) / (ranks * in_window)).backward();
    }
    if (batch % 3 == 2 || batch == 7) twins.step_plain();

    const Scope scope = accelerator.accumulate();
    twins.optimizer.zero_grad();
    const Tensor loss = twins.model->loss(input(rank, batch));
    batch < 3 ? accelerator.backward(loss) : loss.backward();
    EXPECT_EQ(accelerator.sync_gradients(), batch % 3 == 2);
    twins.optimizer.step();
  }
  accelerator.end_accumulation();
  twins.optimizer.step();
  twins.expect_equal();
}

TEST_P(ToolkitAccumulation, AWindowWhoseStepIsLeftOutIsStillCleared) {
  renew({.gradient_accumulation_steps = 2});
  Twins<Vector> twins(accelerator, unit_sgd());
  for (int batch = 0; batch < 4; ++batch) {
    const Scope scope = accelerator.accumulate();
    accelerator.backward(twins.model->dot(batch < 2 ? 100 : -1, 0));
    if (batch >= 2) twins.optimizer.step();
    twins.optimizer.zero_grad();
  }
  EXPECT_TRUE(close(twins.model->weight, torch::tensor({1.0F, 0.0F}), 1e-6));
}

TEST_P(ToolkitAccumulation, EachOfTwoOptimizersMayClearBeforeItsOwnPass) {
  renew({.gradient_accumulation_steps = 2});
  Twins<Vector> first(accelerator, unit_sgd());
  Twins<Vector> second(accelerator, unit_sgd());
  const auto train = [&](Twins<Vector>& twins, const Tensor& loss) {
    twins.optimizer.zero_grad();
    accelerator.backward(loss);
    twins.optimizer.step();
  };
  for (int batch = 0; batch < 6; ++batch) {
    const Scope scope = accelerator.accumulate();
    train(first, first.model->dot(-1, 0));
    train(second, second.model->dot(0, -1));
  }
  EXPECT_TRUE(close(first.model->weight, torch::tensor({3.0F, 0.0F}), 1e-6));
  EXPECT_TRUE(close(second.model->weight, torch::tensor({0.0F, 3.0F}), 1e-6));

  const Scope scope = accelerator.accumulate();
  train(first, first.model->dot(-1, 0) + second.model->dot(9, 9));
  EXPECT_THAT([&] { train(second, second.model->dot(0, -1)); },
              fails_with("zero_grad()", "detach or freeze"));
}

TEST_P(ToolkitAccumulation, ClearingBeforeTheStepThrowsTheWindowAway) {
  renew({.gradient_accumulation_steps = 2});
  Twins<Vector> twins(accelerator, unit_sgd());
  for (int batch = 0; batch < 5; ++batch) {
    const Scope scope = accelerator.accumulate();
    accelerator.backward(twins.model->dot(batch == 0 ? std::nanf("") : -1, 0));
    if (std::isnan(accelerator.clip_grad_norm_(twins.model->parameters(), 9))) {
      twins.optimizer.zero_grad();
    }
    twins.step();
  }
  accelerator.end_accumulation();
  twins.optimizer.zero_grad();
  twins.model->dot(0, -1).backward();
  twins.step();
  EXPECT_TRUE(close(twins.model->weight, torch::tensor({1.0F, 1.0F}), 1e-6));
}

TEST_P(ToolkitAccumulation, APassWithInputsHasItsShareOfTheWindow) {
  renew({.gradient_accumulation_steps = 4});
  Twins<Vector> twins(accelerator, unit_sgd());
  const std::vector<Tensor> inputs = twins.model->parameters();
  for (int batch = 0; batch < 4; ++batch) {
    const Scope scope = accelerator.accumulate();
    twins.model->dot(static_cast<float>(-batch), 0)
        .backward({}, false, false, at::TensorList(inputs));
    twins.step();
  }
  EXPECT_TRUE(close(twins.model->weight, torch::tensor({1.5F, 0.0F}), 1e-6));
}

TEST_P(ToolkitAccumulation, WhatWasKeptBackIsSharedThoughItIsFrozenSince) {
  Twins<Vector> first(accelerator, unit_sgd());
  Twins<Vector> second(accelerator, unit_sgd());
  {
    const Scope scope = accelerator.no_sync();
    accelerator.backward(first.model->dot(static_cast<float>(-2 * rank), 0));
  }
  first.model->weight.set_requires_grad(false);
  accelerator.backward(second.model->dot(1, 1));
  first.step();
  EXPECT_TRUE(
      close(first.model->weight, torch::tensor({static_cast<float>(ranks - 1), 0.0F}), 1e-6));
}

TEST_P(ToolkitAccumulation, WhatOnlyABatchOfNoWeightUsedDoesNotDecay) {
  renew({.gradient_accumulation_steps = 2});
  Twins<Net> twins(accelerator);
  for (const bool counts : {false, true}) {
    const Scope scope = accelerator.accumulate(counts ? 1 : 0);
    accelerator.backward(twins.model->loss(input(0, 0), counts ? "a" : "b"));
    twins.step();
  }
  twins.plain->loss(input(0, 0)).backward();
  twins.step_plain();
  twins.expect_equal();
}

TEST_P(ToolkitAccumulation, TwoModelsMayLeaveOutParametersOnSomeRanks) {
  Twins<Net> first(accelerator);
  Twins<Net> second(accelerator);
  for (int step = 0; step < 3; ++step) {
    const auto loss = [&](Net& one, Net& other, int r) {
      const Tensor earlier = one.loss(input(r, step));
      return earlier + other.loss(input(r, step), step == 2 && r == 0 ? "b" : "a");
    };
    for (int r = 0; r < ranks; ++r) (loss(*first.plain, *second.plain, r) / ranks).backward();
    accelerator.backward(loss(*first.model, *second.model, rank));
    for (Twins<Net>* twins : {&first, &second}) twins->step(), twins->step_plain();
  }
  first.expect_equal();
  second.expect_equal();
}

TEST_P(ToolkitAccumulation, SmallGradientsSurviveTravellingInFp16AndHooksSeeNoScale) {
  renew({.mixed_precision = MixedPrecision::kFp16, .gradient_reduce_dtype = at::kHalf});
  constexpr float kTiny = 0x1p-30F;
  const auto model = std::make_shared<Vector>();
  float seen = 0;
  model->to(device());
  model->weight.register_hook([&](const Tensor& gradient) { seen = gradient[0].item<float>(); });
  torch::optim::SGD sgd(model->parameters(), 1 / kTiny);
  Optimizer optimizer = accelerator.prepare(model, sgd);
  accelerator.backward(model->dot(-kTiny, 0));
  optimizer.step();
  EXPECT_EQ(seen, -kTiny);
  EXPECT_TRUE(close(model->weight, torch::tensor({1.0F, 0.0F}), 1e-6));
}

TEST_P(ToolkitAccumulation, APreemptionWaitsForTheStep) {
  Twins<Vector> twins(accelerator, unit_sgd());
  ASSERT_FALSE(accelerator.preempted());
  {
    const Scope scope = accelerator.no_sync();
    accelerator.backward(twins.model->dot(1, 1));
  }
  ASSERT_EQ(std::raise(SIGUSR1), 0);
  EXPECT_FALSE(accelerator.preempted());
  twins.step();
  EXPECT_TRUE(accelerator.preempted());
}

TEST_P(ToolkitAccumulation, RawWritesToHeldWeightsReachASaveAndAStep) {
  if (!device().is_cpu()) GTEST_SKIP() << "it writes through a pointer";
  Twins<Vector> twins(accelerator, unit_sgd());
  accelerator.backward(twins.model->dot(-1, 0));
  const Scope whole = accelerator.full_weights(twins.model);
  *twins.model->weight.data_ptr<float>() = 5;
  accelerator.save_model(twins.model, folder());
  EXPECT_EQ(load_tensors(folder() / "model.safetensors").at("weight")[0].item<float>(), 5);
  *twins.model->weight.data_ptr<float>() = 7;
  twins.step();
  EXPECT_TRUE(close(twins.model->weight, torch::tensor({8.0F, 0.0F}), 1e-6));
}

TEST_P(ToolkitAccumulation, WhatWouldSpoilAWindowIsAnError) {
  EXPECT_THAT([] { Accelerator({.gradient_accumulation_steps = 0}); },
              fails_with("is 0", "1 or more"));
  renew({.gradient_accumulation_steps = 4});
  Twins<Net> twins(accelerator);
  EXPECT_THAT([&] { std::ignore = accelerator.accumulate(-1); }, fails_with("weight -1"));
  {
    const Scope scope = accelerator.accumulate();
    accelerator.backward(twins.model->loss(input(rank, 0)));
    EXPECT_THAT([&] { std::ignore = accelerator.accumulate(); }, fails_with("still lives"));
    EXPECT_THAT([&] { twins.optimizer.step([] { return Tensor(); }); }, fails_with("closure"));
  }
  EXPECT_THAT([&] { accelerator.backward(twins.model->loss(input(rank, 0))); },
              fails_with("outside accumulate()", "1 of a window's 4", "end_accumulation"));
  EXPECT_THAT([&] { accelerator.set_gradient_accumulation_steps(2); },
              fails_with("1 of a window's 4"));
  EXPECT_THAT([&] { std::ignore = accelerator.accumulate(3); }, fails_with("for all batches"));
  twins.model->block(0).zero_grad();
  EXPECT_THAT([&] { std::ignore = accelerator.accumulate(); },
              fails_with("were cleared", "optimizer's zero_grad()"));
}

TEST_P(ToolkitAccumulation, NoSyncKeepsGradientsForALaterPassOrTheStep) {
  Twins<Net> twins(accelerator);
  const auto head = [](int r) { return r == 0 ? "b" : "a"; };
  const auto keep = [&](int step) {
    const Scope scope = accelerator.no_sync();
    accelerator.backward(twins.model->loss(input(rank, step), head(rank)));
  };
  const std::vector<std::function<void()>> ways_to_clear = {
      [&] { twins.optimizer.zero_grad(); }, [&] { twins.model->zero_grad(); },
      [&] { twins.raw->zero_grad(), twins.model->zero_grad(false), twins.optimizer.zero_grad(); }};
  for (int step = 0; step < 3; ++step) {
    keep(9);
    ways_to_clear.at(static_cast<std::size_t>(step))();
    EXPECT_THAT(collectives_of([&] { keep(step); }),
                testing::Each(testing::StartsWith("all-gathering")));
    for (int r = 0; r < ranks; ++r) {
      (twins.plain->loss(input(r, step), head(r)) / ranks).backward();
      if (step != 1) (twins.plain->loss(input(r, 5), "c", {2, 3}) / ranks).backward();
    }
    if (step != 1) accelerator.backward(twins.model->loss(input(rank, 5), "c", {2, 3}));
    twins.step();
    twins.step_plain();
  }
  twins.expect_equal();
}

TEST_P(ToolkitAccumulation, ZeroingInPlaceClearsWhatWasKeptBack) {
  Twins<Vector> twins(accelerator, unit_sgd());
  const Scope scope = accelerator.no_sync();
  accelerator.backward(twins.model->dot(100, 100));
  twins.model->zero_grad(/*set_to_none=*/false);
  accelerator.backward(twins.model->dot(static_cast<float>(-2 * rank), 0));
  twins.step();
  EXPECT_TRUE(
      close(twins.model->weight, torch::tensor({static_cast<float>(ranks - 1), 0.0F}), 1e-6));
}

TEST_P(ToolkitAccumulation, JoinedRanksWithUnevenDataTrainOnWhatIsThere) {
  const auto batches_of = [](int r) {
    return std::array{3, 5, 0, 4}.at(static_cast<std::size_t>(r % 4));
  };
  // The last batch of each is short.
  const auto rows_of = [&](int r) {
    return torch::randn({std::max((2 * batches_of(r)) - 1, 0), kWidth},
                        at::detail::createCPUGenerator(r));
  };
  for (const int steps : {0, 2}) {
    renew({.gradient_accumulation_steps = std::max(steps, 1)});
    Twins<Net> twins(accelerator);
    const std::int64_t each = 2 * std::int64_t{std::max(steps, 1)};
    for (std::int64_t first = 0; first < (ranks > 1 ? 9 : 5); first += each) {
      std::vector<Tensor> window;
      window.reserve(static_cast<std::size_t>(ranks));
      for (int r = 0; r < ranks; ++r) window.push_back(rows_of(r).slice(0, first, first + each));
      twins.plain->loss(torch::cat(window).to(device())).backward();
      twins.step_plain();
    }
    const auto loader = accelerator.prepare(Rows(rows_of(rank)), {.batch_size = 2, .shard = false});
    auto other = accelerator.prepare(Rows(torch::zeros({99})));
    for (auto& batch : accelerator.join_uneven_inputs(loader)) {
      [[maybe_unused]] const auto running = other.begin();  // It must not hide the joined loop.
      const Scope scope = steps > 0 ? accelerator.accumulate() : Scope();
      accelerator.backward(twins.model->loss(batch.data));
      twins.step();
    }
    twins.expect_equal();
  }
}

TEST_P(ToolkitAccumulation, TheNormIsThatOfAllShardsOnce) {
  Twins<Vector> twins(accelerator, unit_sgd());
  accelerator.backward(twins.model->dot(3, 4));
  const std::vector<Tensor> parameters = twins.model->parameters();
  EXPECT_NEAR(accelerator.clip_grad_norm_(parameters, 9, std::numeric_limits<double>::infinity()),
              4, 1e-6);
  EXPECT_NEAR(accelerator.clip_grad_norm_(parameters, 1), 5, 1e-6);
  twins.step();
  EXPECT_TRUE(close(twins.model->weight, torch::tensor({-0.6F, -0.8F}), 1e-6));
}

TEST_P(ToolkitAccumulation, AScheduleAdvancesOncePerUpdate) {
  renew({.mixed_precision = MixedPrecision::kFp16, .gradient_accumulation_steps = 2});
  Twins<Vector> twins(accelerator, unit_sgd());
  WarmupLR linear(*twins.raw, {.warmup_steps = 2, .decay = Decay::kLinear, .total_steps = 10});
  Scheduler scheduler = accelerator.prepare(linear, twins.optimizer);
  std::vector<double> rates;
  for (int batch = 0; batch < 24; ++batch) {
    const Scope scope = accelerator.accumulate();
    const bool overflows = batch == 6 && rank == ranks - 1;
    accelerator.backward(
        twins.model->dot(overflows ? std::numeric_limits<float>::infinity() : 1, 0));
    if (accelerator.sync_gradients()) {
      rates.push_back(twins.raw->param_groups().front().options().get_lr());
    }
    twins.step();
    scheduler.step();
  }
  EXPECT_THAT(rates, testing::ElementsAre(0, 0.5, 1, 0.875, 0.875, 0.75, 0.625, 0.5, 0.375, 0.25,
                                          0.125, 0));
}

TEST_P(ToolkitAccumulation, LocalSgdAveragesTheReplicasNowAndThen) {
  if (GetParam() == "ignoring") GTEST_SKIP() << "its replicas overlap";
  const int per_replica = shard_ranks();
  std::vector<std::shared_ptr<Net>> replicas;
  std::vector<std::unique_ptr<torch::optim::Optimizer>> optimizers;
  for (int r = 0; r < ranks; r += per_replica) {
    optimizers.push_back(decaying_sgd()(replicas.emplace_back(reference<Net>())->parameters()));
  }
  const auto average = [&] {
    const torch::NoGradGuard no_grad;
    for (std::size_t i = 0; i < replicas.front()->parameters().size(); ++i) {
      std::vector<Tensor> all;
      all.reserve(replicas.size());
      for (const auto& replica : replicas) all.push_back(replica->parameters()[i]);
      const Tensor mean = torch::stack(all).mean(0);
      for (const Tensor& parameter : all) parameter.copy_(mean);
    }
  };
  for (int step = 1; step <= 5; ++step) {
    for (int r = 0; r < ranks; ++r) {
      (replicas.at(static_cast<std::size_t>(r / per_replica))->loss(input(r, step)) / per_replica)
          .backward();
    }
    for (const auto& optimizer : optimizers) optimizer->step(), optimizer->zero_grad();
    if (step == 3 || step == 5) average();
  }

  Twins<Net> twins(accelerator);
  const auto train = [&](int step) {
    accelerator.backward(twins.model->loss(input(rank, step)));
    twins.step();
  };
  accelerator.local_sgd(3, [&] {
    for (int step = 1; step <= 5; ++step) train(step);
  });
  expect_close(state_of(*twins.model), state_of(*replicas.front()), kTolerance);

  // Their momenta differ now, and yet they must not drift apart.
  train(6);
  const Tensor all = accelerator.gather(twins.model->block(0).bias.clone().unsqueeze(0));
  EXPECT_TRUE(same(all, all[0].expand_as(all)));
}

INSTANTIATE_TEST_SUITE_P(, ToolkitAccumulation, ToolkitTest::all_strategies(),
                         ToolkitTest::name_of);

}  // namespace
}  // namespace muster::test
