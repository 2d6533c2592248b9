// The program's own optimizer, scheduler and backward pass, and LibTorch's helpers, after prepare.

#include <ATen/autocast_mode.h>

#include "tests/ranks/habits.h"
#include "tests/ranks/toolkit.h"

namespace muster::test {
namespace {

using ToolkitOwnObjects = ToolkitTest;
using habits::Layerwise;
using torch::optim::SGD;

Tensor pair_of(float first, float second) { return torch::tensor({first, second}); }

TEST_P(ToolkitOwnObjects, TheOriginalsAccumulateClipAndScheduleAsThePreparedOnesDo) {
  constexpr double kLimit = 0.05;
  for (int habit = 0; habit < 4; ++habit) {
    SCOPED_TRACE(habit);
    settings.gradient_clipping = habit == 0 ? kLimit : 0;
    renew({.gradient_accumulation_steps = 3});
    Twins<Net> twins(accelerator);
    torch::optim::StepLR plain_schedule(*twins.plain_optimizer, 1, 0.5);
    torch::optim::StepLR schedule(*twins.raw, 1, 0.5);
    const auto clip = [&](const std::vector<Tensor>& parameters) {
      const double type = habit == 2 ? std::numeric_limits<double>::infinity() : 2;
      habit == 3 ? nn::utils::clip_grad_value_(parameters, kLimit)
                 : void(nn::utils::clip_grad_norm_(parameters, kLimit, type));
    };
    for (int batch = 0; batch < 9; ++batch) {
      for (int r = 0; r < ranks; ++r) (twins.plain->loss(input(r, batch)) / (3 * ranks)).backward();
      if (batch % 3 == 2) {
        clip(twins.plain->parameters());
        twins.step_plain();
        plain_schedule.step();
      }
      const Scope scope = accelerator.accumulate();
      if (habit == 1) twins.model->zero_grad();
      if (habit == 2) twins.raw->zero_grad(/*set_to_none=*/false);
      twins.model->loss(input(rank, batch)).backward();
      if (habit > 0) {
        clip(habit == 1 ? twins.model->parameters() : twins.raw->param_groups().front().params());
      }
      twins.raw->step();
      if (habit == 0) twins.raw->zero_grad();
      if (habit == 3) twins.model->zero_grad();
      schedule.step();
    }
    EXPECT_EQ(twins.optimizer.steps(), 3U);
    twins.expect_equal();
  }
}

TEST_P(ToolkitOwnObjects, LibTorchsClippingSeesTheNormOfAllShards) {
  struct Wide : Vector {
    Tensor wide = register_parameter("wide", torch::zeros({64}));
  };
  for (const bool by_groups : {true, false}) {
    Twins<Wide> twins(accelerator, unit_sgd());
    accelerator.backward(twins.model->wide.sum());
    EXPECT_NEAR(
        nn::utils::clip_grad_norm_(
            by_groups ? twins.raw->param_groups().front().params() : twins.model->parameters(), 1),
        8, 1e-5);
    twins.step();
    EXPECT_TRUE(close(twins.model->wide, torch::full({64}, -0.125), 1e-6));
    accelerator.free_memory();
  }
  if (shard_ranks() == 1) return;
  Twins<Wide> twins(accelerator, unit_sgd());
  accelerator.backward((twins.model->wide * torch::arange(64, device())).sum());
  const Tensor shard = twins.raw->param_groups().front().params().back().grad();
  shard.div_(shard.norm() + 1);
  EXPECT_THAT([&] { twins.step(); }, fails_with("different numbers", "clip_grad_norm_"));
}

TEST_P(ToolkitOwnObjects, TheLosssOwnBackwardIsScaledAndAnOverflowSkipsTheOriginalsStep) {
  renew({.mixed_precision = MixedPrecision::kFp16});
  constexpr float kTiny = 0x1p-30F;
  const auto model = std::make_shared<Vector>();
  SGD sgd(model->parameters(), 1 / kTiny);
  const Optimizer optimizer = accelerator.prepare(model, sgd);
  const Tensor other = torch::ones({}, device()).requires_grad_();
  const auto train = [&](float gradient) {
    ((model->weight[0] * other).to(torch::kHalf).to(torch::kFloat) * gradient + other).backward();
    nn::utils::clip_grad_value_(model->parameters(), 1);
    sgd.step();
    sgd.zero_grad();
  };
  train(-kTiny);
  EXPECT_TRUE(close(model->weight, pair_of(1, 0), 1e-6));
  EXPECT_EQ(other.grad().item<float>(), 1);
  train(100);
  EXPECT_TRUE(optimizer.step_was_skipped());
  EXPECT_TRUE(close(model->weight, pair_of(1, 0), 1e-6));
}

TEST_P(ToolkitOwnObjects, ASchedulerNeedsNoStepOfItsOptimizer) {
  Twins<Vector> twins(accelerator, unit_sgd());
  torch::optim::StepLR schedule(*twins.raw, 1, 0.5);
  Scheduler scheduler = accelerator.prepare(schedule, twins.optimizer);
  for (int i = 0; i < 4; ++i) scheduler.step();
  EXPECT_EQ(twins.raw->param_groups().front().options().get_lr(), 0.125);
}

TEST_P(ToolkitOwnObjects, ASchedulerAheadOfItsOptimizerAdvancesOncePerWindow) {
  renew({.gradient_accumulation_steps = 3});
  for (const bool before_pass : {true, false}) {
    Twins<Vector> twins(accelerator, unit_sgd());
    torch::optim::StepLR schedule(*twins.raw, 1, 0.5);
    Scheduler scheduler = accelerator.prepare(schedule, twins.optimizer);
    for (int batch = 0; batch < 9; ++batch) {
      const Scope scope = accelerator.accumulate();
      if (before_pass) scheduler.step();
      accelerator.backward(twins.model->dot(-1, 0));
      if (!before_pass) scheduler.step();
      twins.step();
    }
    EXPECT_TRUE(close(twins.model->weight, pair_of(1.75, 0), 1e-6)) << before_pass;
    accelerator.free_memory();
  }
}

TEST_P(ToolkitOwnObjects, AnOptimizerThatGoesByShapesAndNormsIsRight) {
  for (const bool is_direct : {false, true}) {
    Twins<Net> twins(accelerator, optimizer_with<Layerwise>(0.1));
    for (int step = 0; step < 3; ++step) {
      for (int r = 0; r < ranks; ++r) (twins.plain->loss(input(r, step)) / ranks).backward();
      twins.step_plain();
      accelerator.backward(twins.model->loss(input(rank, step)));
      is_direct ? twins.raw->step() : twins.optimizer.step();
      twins.raw->zero_grad();
    }
    twins.expect_equal();
    accelerator.free_memory();
  }
}

TEST_P(ToolkitOwnObjects, GradientsMayBeReadChangedAndAssigned) {
  Twins<Vector> twins(accelerator, unit_sgd());
  const Tensor weight = twins.model->weight;
  accelerator.backward(twins.model->dot(static_cast<float>(2 * rank), 1));
  const auto mean = static_cast<float>(ranks - 1);
  EXPECT_TRUE(close(weight.grad().clone(), pair_of(mean, 1), 1e-6));
  weight.grad()[1].fill_(3);
  twins.step();
  EXPECT_TRUE(close(weight, pair_of(-mean, -3), 1e-6));

  weight.mutable_grad() = pair_of(static_cast<float>(-2 * rank), -1).to(device());
  twins.step();
  EXPECT_TRUE(close(weight, pair_of(0, -2), 1e-6));

  weight.mutable_grad() = pair_of(static_cast<float>(-2 * rank), 0).to(device());
  accelerator.backward(twins.model->dot(0, -2));
  twins.step();
  EXPECT_TRUE(close(weight, pair_of(mean, 0), 1e-6));
}

TEST_P(ToolkitOwnObjects, AGradientThatIsKeptStaysAsItWas) {
  for (const bool through_model : {true, false}) {
    Twins<Vector> twins(accelerator, unit_sgd());
    const Tensor weight = twins.model->weight;
    accelerator.backward(twins.model->dot(1, 2));
    // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): grad() is to change.
    const Tensor first = weight.grad();
    through_model ? twins.model->zero_grad() : twins.optimizer.zero_grad();
    accelerator.backward(twins.model->dot(5, 0));
    EXPECT_TRUE(close(first.clone(), pair_of(1, 2), 1e-6));
    weight.mutable_grad() = first + weight.grad();
    twins.step();
    EXPECT_TRUE(close(weight, pair_of(-6, -2), 1e-6));
    accelerator.free_memory();
  }
}

TEST_P(ToolkitOwnObjects, LibTorchsClippingComesAfterSharing) {
  const float own = rank == 0 ? static_cast<float>((3 * ranks) - 1) : -1;
  for (const bool assigns : {true, false}) {
    Twins<Vector> twins(accelerator, unit_sgd());
    if (assigns) {
      twins.model->weight.mutable_grad() = pair_of(own, 0).to(device());
    } else {
      const Scope scope = accelerator.no_sync();
      accelerator.backward(twins.model->dot(own, 0));
    }
    EXPECT_NEAR(nn::utils::clip_grad_norm_(twins.model->parameters(), 1), 2, 1e-5);
    twins.step();
    EXPECT_TRUE(close(twins.model->weight, pair_of(-1, 0), 1e-5));
    accelerator.free_memory();
  }
}

TEST_P(ToolkitOwnObjects, AProbeOnAFrozenModelIsRefusedUnlessItIsPreparedOrEachRanksOwn) {
  if (ranks == 1) GTEST_SKIP() << "needs two ranks";
  const auto model = seeded<Net>();
  for (const Tensor& parameter : model->parameters()) parameter.set_requires_grad(false);
  accelerator.prepare(model);
  const auto train = [&](bool prepares) {
    const Tensor shift = torch::zeros({kWidth}, device()).requires_grad_();
    SGD sgd({shift}, 0.1);
    std::optional<Optimizer> prepared;
    if (prepares) prepared = accelerator.prepare(sgd);
    for (int step = 0; step < 4; ++step) {
      model->loss(input(rank, step) + shift).backward();
      sgd.step();
      sgd.zero_grad();
    }
    return accelerator.gather(shift.detach().unsqueeze(0));
  };
  EXPECT_THAT([&] { train(false); }, fails_with("[17]", "Accelerator::prepare", "no_sync"));
  {
    const Scope apart = accelerator.no_sync();
    const Tensor all = train(false);
    EXPECT_FALSE(same(all[0], all[1]));
  }
  const Tensor all = train(true);
  EXPECT_TRUE(same(all[0], all[1]));
}

TEST_P(ToolkitOwnObjects, ACheckpointIsRefusedForUnseenStepsAndLateTensors) {
  const auto model = seeded<Net>();
  accelerator.prepare(model);
  Layerwise own(model->parameters(), 0.1);
  const auto save = [&] { accelerator.save_state(folder(), {.step = 1}); };
  accelerator.backward(model->loss(input(rank, 0)));
  own.step(nullptr);
  model->zero_grad();
  EXPECT_THAT(save, fails_with("an optimizer", "not prepared"));
  Optimizer optimizer = accelerator.prepare(own);
  EXPECT_THAT(save, fails_with("how far training is"));

  optimizer.step();
  const nn::BatchNorm1d late = model->register_module("late", nn::BatchNorm1d(3));
  EXPECT_THAT(save, fails_with("late.running_mean", "after prepare()"));
  accelerator.prepare(late);
  save();
}

TEST_P(ToolkitOwnObjects, AShortWindowDoesNotRescaleWhatCameBeforeIt) {
  renew({.gradient_accumulation_steps = 2});
  Twins<Vector> twins(accelerator, unit_sgd());
  accelerator.backward(twins.model->dot(1, 0));
  {
    const Scope scope = accelerator.accumulate();
    accelerator.backward(twins.model->dot(0, 1));
  }
  EXPECT_THAT([&] { accelerator.end_accumulation(); }, fails_with("earlier backward pass"));
}

TEST_P(ToolkitOwnObjects, AHeadThatComesLateAndALooseTensorAreTrainedInStep) {
  Twins<Net> twins(accelerator);
  struct Extra {
    nn::Linear head;
    Tensor scale;
    SGD sgd;
  };
  const auto extend = [](Net& net, int seed) {
    torch::manual_seed(static_cast<std::uint64_t>(seed));
    nn::Linear head = net.register_module("late", nn::Linear(kWidth, 1));
    head->to(device());
    const Tensor scale = torch::ones({}, device()).requires_grad_();
    return Extra{head, scale,
                 SGD(std::vector{head->weight, head->bias, scale},
                     torch::optim::SGDOptions(0.1).momentum(0.5))};
  };
  const auto loss = [](Net& net, Extra& extra, const Tensor& x) {
    return (extra.head(net.apply_block(0, x)) * extra.scale - 1).square().mean();
  };
  Extra plain = extend(*twins.plain, 0);
  Extra late = extend(*twins.model, rank);
  twins.initial = state_of(*twins.plain);
  const Optimizer prepared = accelerator.prepare(late.sgd);
  for (int step = 0; step < 4; ++step) {
    for (int r = 0; r < ranks; ++r) (loss(*twins.plain, plain, input(r, step)) / ranks).backward();
    twins.step_plain();
    accelerator.backward(loss(*twins.model, late, input(rank, step)));
    twins.step();
    for (Extra* extra : {&plain, &late}) extra->sgd.step(), extra->sgd.zero_grad();
  }
  twins.expect_equal();
  EXPECT_TRUE(close(late.scale, plain.scale, kTolerance));
  EXPECT_THAT([&] { accelerator.prepare(late.head); },
              fails_with("weight", "before its optimizer"));
}

TEST_P(ToolkitOwnObjects, ATensorThatIsTrainedApartIsRefusedAndAnInputIsNot) {
  if (ranks == 1) GTEST_SKIP() << "needs two ranks";
  Twins<Net> twins(accelerator);
  const Tensor x = input(rank, 0).requires_grad_();
  const Tensor shift = torch::zeros({kWidth}, device()).requires_grad_();
  SGD own({shift}, 0.1);
  const auto train = [&](bool with_shift) {
    for (int step = 0; step < 4; ++step) {
      accelerator.backward(twins.model->loss(with_shift ? x + shift : x));
      twins.step();
      own.step();
    }
  };
  train(false);
  EXPECT_THAT([&] { train(true); }, fails_with("[17]", "Accelerator::prepare"));
}

TEST_P(ToolkitOwnObjects, AnUpdateThatLeavesOutASettingIsRefused) {
  settings.gradient_clipping = 1;
  renew();
  Twins<Net> twins(accelerator, optimizer_with<Layerwise>(0.1));
  accelerator.backward(twins.model->loss(input(rank, 0)));
  twins.raw->step();
  EXPECT_THAT([&] { twins.raw->zero_grad(); }, fails_with("direct step()", "gradient_clipping"));

  renew({.gradient_accumulation_steps = 4});
  Twins<Vector> unaccumulated(accelerator, unit_sgd());
  accelerator.backward(unaccumulated.model->dot(1, 1));
  EXPECT_THAT([&] { unaccumulated.step(); }, fails_with("is 4", "Accelerator::accumulate"));
  const Scope scope = accelerator.accumulate();
  unaccumulated.model->weight.mutable_grad() = pair_of(1, 1).to(device());
  EXPECT_THAT([&] { unaccumulated.step(); }, fails_with("assigned", "cannot be accumulated"));
  EXPECT_TRUE(same(unaccumulated.model->weight, pair_of(0, 0)));
}

TEST_P(ToolkitOwnObjects, AnotherOptimizersStepDoesNotHideSuchAnUpdate) {
  settings.gradient_clipping = 1;
  for (const bool stock_is_first : {false, true}) {
    renew();
    Twins<Net> own(accelerator, optimizer_with<Layerwise>(0.1));
    Twins<Net> stock(accelerator);
    const auto train = [&] {
      accelerator.backward(own.model->loss(input(rank, 0)) + stock.model->loss(input(rank, 0)));
      if (stock_is_first) stock.step();
      own.raw->step();
      stock_is_first ? own.raw->zero_grad() : stock.step();
    };
    EXPECT_THAT(train, fails_with("direct step()", "gradient_clipping"));
  }
}

TEST_P(ToolkitOwnObjects, ACheckpointThatWouldLackSomethingIsRefused) {
  const auto model = seeded<Net>();
  accelerator.prepare(model);
  torch::optim::Adam adam(model->parameters(), 0.1);
  const auto save = [&] { accelerator.save_state(folder(), {.step = 1}); };
  model->loss(input(rank, 0)).backward();
  adam.step();
  EXPECT_THAT(save, fails_with("an optimizer", "not prepared"));

  const Optimizer optimizer = accelerator.prepare(adam);
  torch::optim::StepLR schedule(adam, 1, 0.5);
  schedule.step();
  EXPECT_THAT(save, fails_with("a scheduler", "not prepared"));

  const Scheduler scheduler = accelerator.prepare(schedule, optimizer);
  model->loss(input(rank, 0)).backward();
  EXPECT_THAT(save, fails_with("between a backward pass and its step"));
  EXPECT_THAT(names_in(folder()), testing::IsEmpty());
  adam.step();
  save();
}

TEST_P(ToolkitOwnObjects, ALooseTensorsOptimizerMustBePreparedForACheckpoint) {
  Twins<Net> twins(accelerator);
  const Tensor loose = torch::ones({1}, device()).requires_grad_();
  torch::optim::Adam adam({loose}, 0.1);
  for (int step = 0; step < 2; ++step) {
    accelerator.backward(twins.model->loss(input(rank, step)) + loose.square().sum());
    twins.step();
    adam.step();
  }
  EXPECT_THAT([&] { accelerator.save_state(folder(), {.step = 2}); },
              fails_with("an optimizer", "not prepared"));
}

TEST_P(ToolkitOwnObjects, TorchSaveKeepsTheOldFileAndTorchLoadIsSharded) {
  const TempDir own;
  const std::string file = own.path() / "saved.pt";
  const MakeOptimizer adam = optimizer_with<torch::optim::Adam>(0.01);
  for (const bool loads_first : {true, false}) {
    const auto plain = reference<Net>();
    const auto plain_adam = adam(plain->parameters());
    const auto train_plain = [&] {
      for (int r = 0; r < ranks; ++r) (plain->loss(input(r, 0)) / ranks).backward();
      plain_adam->step();
      plain_adam->zero_grad();
    };
    train_plain();
    if (!device().is_cpu()) GTEST_SKIP() << "an archive has no place for the mock";
    torch::save(*plain_adam, file);

    const auto model = seeded<Net>();
    const auto raw = adam(model->parameters());
    if (loads_first) torch::load(*raw, file);
    Optimizer optimizer =
        accelerator.prepare(model, *raw, {.weights = write_checkpoint(state_of(*plain))});
    if (!loads_first) torch::load(*raw, file);
    train_plain();
    accelerator.backward(model->loss(input(rank, 0)));
    optimizer.step();

    // Before anything reads the weights, which some strategies then keep whole.
    if (is_sharded()) {
      const std::string before = read_file(file);
      EXPECT_THAT([&] { torch::save(*raw, file); }, fails_with("save_state"));
      EXPECT_THAT([&] { torch::save(model, file); }, fails_with("save_model", "full_weights"));
      EXPECT_TRUE(read_file(file) == before);
    }
    expect_close(state_of(*model), state_of(*plain), kTolerance);
    {
      const Scope whole = accelerator.full_weights(model);
      torch::save(model, file);
    }
    auto loaded = seeded<Net>(1);
    torch::load(loaded, file);
    expect_close(state_of(*loaded), state_of(*plain), kTolerance);
    accelerator.free_memory();
  }
}

TEST_P(ToolkitOwnObjects, AutocastCoversThePreparedModelsAndNothingElse) {
  renew({.mixed_precision = MixedPrecision::kBf16});
  const Twins<Net> first(accelerator);
  const Twins<Net> second(accelerator);
  Accelerator exact({.mixed_precision = MixedPrecision::kNo});
  const Twins<Net> third(exact);
  Accelerator narrow({.mixed_precision = MixedPrecision::kFp16});
  const Twins<Net> fourth(narrow);
  const Tensor x = input(rank, 0);
  EXPECT_EQ(first.model->apply_block(0, x).dtype(), torch::kBFloat16);
  EXPECT_EQ(second.model->apply_block(0, x).dtype(), torch::kBFloat16);
  EXPECT_EQ(third.model->apply_block(0, x).dtype(), torch::kFloat);
  EXPECT_EQ(fourth.model->apply_block(0, x).dtype(), torch::kHalf);
  EXPECT_EQ(first.plain->apply_block(0, x).dtype(), torch::kFloat);
  EXPECT_FALSE(at::autocast::is_autocast_enabled(device().type()));

  // Inside a model, products of its results are covered too. What is taken out of it is not.
  const Tensor inside = x + first.model->block(0).bias;
  EXPECT_EQ(inside.matmul(inside.t()).dtype(), torch::kBFloat16);
  for (const Tensor& outside :
       {x, inside.detach(), first.model->apply_block(0, x).to(torch::kFloat)}) {
    EXPECT_EQ(outside.matmul(outside.t()).dtype(), torch::kFloat);
  }
  const c10::impl::ExcludeDispatchKeyGuard libtorchs_guard(c10::autocast_dispatch_keyset);
  EXPECT_EQ(first.model->apply_block(0, x).dtype(), torch::kFloat);
}

INSTANTIATE_TEST_SUITE_P(, ToolkitOwnObjects, ToolkitTest::all_strategies(), ToolkitTest::name_of);

}  // namespace
}  // namespace muster::test
