// Whatever route a change takes, the ranks agree after the step, or the job ends with a name.

#include "tests/mock/counts.h"
#include "tests/ranks/toolkit.h"

namespace muster::test {
namespace {

class ToolkitReplicas : public ToolkitTest {
 protected:
  using Change = std::function<void(const Tensor& parameter, const Tensor& values)>;

  static std::vector<Change> ways_to_change() {
    return {[](const Tensor& parameter, const Tensor& values) { parameter.set_data(values); },
            [](const Tensor& parameter, const Tensor& values) { parameter.copy_(values); },
            [](const Tensor& parameter, const Tensor& values) { parameter.data().copy_(values); },
            [](const Tensor& parameter, const Tensor& values) {
              parameter.detach().view(-1).zero_().add_(values.view(-1));
            }};
  }

  static Tensor values_of_rank(int r) { return input(r, 77)[0].clone(); }

  /// Leaves no trace in the tensor.
  static void poke(const Tensor& tensor, double amount) {
    tensor.variable_data().view(-1)[-1].add_(amount);
  }

  void plain_step(const Twins<Net>& twins, int step) const {
    for (int r = 0; r < ranks; ++r) (twins.plain->loss(input(r, step)) / ranks).backward();
    twins.step_plain();
  }
  void prepared_step(Twins<Net>& twins, int step) {
    accelerator.backward(twins.model->loss(input(rank, step)));
    twins.step();
  }

  void expect_alike(const nn::Module& model) {
    for (const auto& [name, tensor] : state_of(model)) {
      const Tensor all = accelerator.gather(tensor.unsqueeze(0));
      EXPECT_TRUE(same(all, all.narrow(0, 0, 1).expand_as(all))) << name;
    }
  }

  bool has_replicas() const { return ranks > shard_ranks(); }
  float mean_of_ranks_from_1() const { return static_cast<float>(ranks + 1) / 2; }
};

TEST_P(ToolkitReplicas, AParameterThatEachRankSetsInItsForwardPassGetsRankZeros) {
  for (const Change& change : ways_to_change()) {
    renew();
    Twins<Net> twins(accelerator, unit_sgd());
    for (int step = 0; step < 2; ++step) {
      // Its gradient is 1 whatever it holds.
      const Tensor bias = twins.model->block(1).bias;
      {
        const torch::NoGradGuard no_grad;
        change(bias, values_of_rank(rank) * (step + 1));
      }
      const Tensor other = twins.model->apply_block(2, input(rank, 0));
      EXPECT_TRUE(same(bias, values_of_rank(rank) * (step + 1)));
      accelerator.backward(bias.sum() + other.sum());
      twins.step();
      EXPECT_TRUE(close(bias, (values_of_rank(0) * (step + 1)) - 1, 1e-6));
    }
    expect_alike(*twins.model);
  }
}

TEST_P(ToolkitReplicas, AChangeThatOneRankMakesReachesAllBeforeTheStep) {
  for (const Change& change : ways_to_change()) {
    renew();
    Twins<Net> twins(accelerator);
    for (int r = 0; r < ranks; ++r) (twins.plain->loss(input(r, 0)) / ranks).backward();
    accelerator.backward(twins.model->loss(input(rank, 0)));
    {
      const torch::NoGradGuard no_grad;
      const Scope whole = accelerator.full_weights(twins.model);
      twins.plain->block(2).bias.copy_(values_of_rank(0));
      if (rank == ranks - 1) change(twins.model->block(2).bias, values_of_rank(0));
    }
    twins.step_plain();
    twins.step();
    plain_step(twins, 1);
    prepared_step(twins, 1);
    twins.expect_equal();
  }
}

TEST_P(ToolkitReplicas, ChangesInRunUnevenAreMadeOnce) {
  Twins<Net> twins(accelerator);
  const torch::NoGradGuard no_grad;
  accelerator.run_uneven([&] {
    for (int i = 0; i < rank; ++i) twins.model->loss(input(rank, i));
    twins.model->block(0).weight.add_(1);
    if (rank == ranks - 1) twins.model->block(3).weight.mul_(2);
  });
  twins.plain->block(0).weight.add_(1);
  twins.plain->block(3).weight.mul_(2);
  accelerator.save_model(twins.model, folder());
  expect_close(load_tensors(folder()), state_of(*twins.plain), 0);
  twins.expect_equal(0);
}

TEST_P(ToolkitReplicas, ALoadTakesThePlaceOfEarlierChanges) {
  Twins<Net> twins(accelerator);
  plain_step(twins, 0);
  prepared_step(twins, 0);
  accelerator.save_state(folder());
  twins.model->block(0).bias.set_data(values_of_rank(rank));
  twins.model->block(2).bias.data().copy_(values_of_rank(rank));
  accelerator.load_state(folder());
  plain_step(twins, 1);
  prepared_step(twins, 1);
  twins.expect_equal();
}

TEST_P(ToolkitReplicas, AChangeTooLargeToKeepMustBeTheSameUnderFsdp) {
  if (GetParam() != "full" || ranks == 1) GTEST_SKIP() << "needs shards";
  nn::Module model;
  const Tensor weight = model.register_parameter("weight", torch::zeros({17'000'000}));
  accelerator.prepare(model);
  weight.data().fill_(1);
  accelerator.backward(weight[0]);
  weight.data().fill_(rank);
  EXPECT_THAT([&] { accelerator.backward(weight[0]); }, fails_with("'weight'", "different ways"));
}

TEST_P(ToolkitReplicas, SetDataDoesNotLoseValuesThatAnotherTensorStandsFor) {
  if (GetParam() != "full") GTEST_SKIP() << "needs shards";
  Twins<Net> twins(accelerator);
  const Tensor bias = twins.model->block(0).bias;
  const Tensor backup = bias.data();
  bias.set_data(values_of_rank(0));
  const auto path = folder();
  EXPECT_THAT([&] { accelerator.save_model(twins.model, path); },
              fails_with("blocks.0.bias", "clone()"));
  bias.set_data(backup);
  expect_close(state_of(*twins.model), state_of(*twins.plain), 0);
}

TEST_P(ToolkitReplicas, ARawWriteToHeldShardsReachesAllRanks) {
  if (!is_sharded() || !device().is_cpu()) GTEST_SKIP() << "needs shards on the CPU";
  Twins<Net> twins(accelerator);
  {
    const Scope whole = accelerator.full_weights(twins.model);
    if (rank == ranks - 1) std::fill_n(twins.model->block(2).bias.data_ptr<float>(), kWidth, 7.0F);
  }
  accelerator.save_model(twins.model, folder());
  EXPECT_TRUE(same(load_tensors(folder()).at("blocks.2.bias"), torch::full({kWidth}, 7.0F)));
}

TEST_P(ToolkitReplicas, AChangeWithNoTraceEndsTheJobWithinAFewSteps) {
  if (!has_replicas()) GTEST_SKIP() << "needs two replicas";
  for (const bool by_hand : {false, true}) {
    if (by_hand && is_sharded()) continue;
    renew();
    nn::Module model;
    const Tensor first = model.register_parameter("first", torch::ones({200'000}));
    const Tensor last = model.register_parameter("last", torch::ones({200'000}));
    torch::optim::SGD sgd(model.parameters(), 0.1);
    Optimizer optimizer = accelerator.prepare(model, sgd);
    const auto train = [&](int steps) {
      for (int step = 0; step < steps; ++step) {
        accelerator.backward(first.sum() + last[0]);
        if (by_hand) {
          first.data().sub_(first.grad(), 0.1);
        } else {
          optimizer.step();
        }
        optimizer.zero_grad();
        accelerator.wait_for_everyone();
      }
    };
    train(3);
    if (rank == ranks - 1) poke(sgd.param_groups().front().params().back(), 0.01);
    // A device's fingerprints come a little later.
    EXPECT_THAT([&] { train(device().is_cpu() ? 9 : 40); }, fails_with("drifted apart", "'last'"));
  }
}

TEST_P(ToolkitReplicas, NoDivergedStateIsSaved) {
  if (!has_replicas()) GTEST_SKIP() << "needs two replicas";
  nn::Module model;
  const Tensor weight = model.register_parameter("weight", torch::ones({64}));
  torch::optim::AdamW adamw(model.parameters(), 0.1);
  Optimizer optimizer = accelerator.prepare(model, adamw);
  accelerator.backward(weight.sum());
  optimizer.step();
  const auto path = folder();
  const Tensor trained = adamw.param_groups().front().params().front();

  auto& state = static_cast<torch::optim::AdamWParamState&>(*adamw.state().begin()->second);
  if (rank == 0) poke(state.exp_avg_sq(), 1);
  EXPECT_THAT([&] { accelerator.save_state(path); }, fails_with("optimizer's state", "'weight'"));
  if (rank == 0) poke(trained, 1);
  EXPECT_THAT([&] { accelerator.save_state(path); }, fails_with("drifted apart: 'weight'"));
  EXPECT_THAT([&] { accelerator.save_model(model, path); }, fails_with("drifted apart: 'weight'"));
  EXPECT_THAT(names_in(path), testing::IsEmpty());
}

TEST_P(ToolkitReplicas, ReplicasThatNeverSharedAGradientAreNotSaved) {
  if (is_sharded() || ranks == 1) GTEST_SKIP() << "needs whole replicas";
  const auto model = seeded<Vector>();
  accelerator.prepare(model);
  for (int step = 0; step < 2; ++step) {
    const Tensor loss = model->dot(static_cast<float>(rank), 1);
    model->weight.data().sub_(torch::autograd::grad({loss}, {model->weight}).front());
  }
  const auto path = folder();
  EXPECT_THAT([&] { accelerator.save_model(model, path); },
              fails_with("trained apart", "'weight'"));
}

TEST_P(ToolkitReplicas, RoundingOfUnlikeProcessorsIsRemoved) {
  if (!has_replicas()) GTEST_SKIP() << "needs two replicas";
  nn::Module model;
  const Tensor weight = model.register_parameter("weight", torch::ones({64}));
  torch::optim::SGD sgd(model.parameters(), 0.1);
  const Optimizer optimizer = accelerator.prepare(model, sgd);
  if (rank == 0) poke(sgd.param_groups().front().params().front(), 0x1p-23);
  accelerator.save_model(model, folder());
  expect_alike(model);
  EXPECT_TRUE(close(weight, torch::ones({64}), 0x1p-23));
}

TEST_P(ToolkitReplicas, AnOptimizerThatAddsNoiseAddsTheSameToAllReplicas) {
  if (!device().is_cpu()) GTEST_SKIP() << "the mock has no generator of its own";
  struct Langevin : torch::optim::SGD, ElementWise {
    using SGD::SGD;
    Tensor step(LossClosure /*closure*/) override {
      const Tensor& trained = param_groups().front().params().front();
      trained.data().add_(torch::randn_like(trained));
      return {};
    }
  };
  torch::manual_seed(static_cast<std::uint64_t>(rank));
  nn::Module model;
  model.register_module("1", nn::Identity());
  const Tensor weight = model.register_parameter("weight", torch::zeros({9'600}));
  Langevin langevin(model.parameters(), 1);
  Optimizer optimizer = accelerator.prepare(model, langevin);
  for (int step = 0; step < 4; ++step) {
    accelerator.backward(weight.sum());
    optimizer.step();
  }
  expect_alike(model);
  // Each step and each shard has noise of its own.
  EXPECT_NEAR(weight.var().item<double>(), 4, 0.3);
  EXPECT_FALSE(same(weight.narrow(0, 0, 4'800), weight.narrow(0, 4'800, 4'800)));
}

TEST_P(ToolkitReplicas, UnequalRatesAreRefusedBeforeTheStep) {
  if (ranks == 1) GTEST_SKIP() << "needs two ranks";
  Twins<Vector> twins(accelerator, unit_sgd());
  accelerator.backward(twins.model->dot(1, 1));
  if (rank == 1) twins.raw->param_groups().front().options().set_lr(0.5);
  EXPECT_THAT([&] { twins.step(); }, fails_with("lr = 1", "rank 1 has lr = 0.5"));
  EXPECT_TRUE(same(twins.model->weight, torch::zeros({2})));
}

TEST_P(ToolkitReplicas, GradientsOfTheProgramsOwnAreAveraged) {
  if (is_sharded()) GTEST_SKIP() << "needs whole gradients";
  const auto own = static_cast<float>(rank + 1);
  const Tensor mine = torch::full({2}, own, device());
  const float mean = mean_of_ranks_from_1();
  using Route = std::function<void(Vector&)>;
  const auto after_pass = [&](Vector& model) {
    accelerator.backward(model.dot(1, 1));
    return model.weight.grad();
  };
  const std::vector<std::pair<Route, float>> routes = {
      {[&](Vector& model) { model.weight.mutable_grad() = mine.clone(); }, mean},
      {[&](Vector& model) {
         model.weight.mutable_grad() =
             torch::autograd::grad({model.dot(own, own)}, {model.weight}).front();
       },
       mean},
      {[&](Vector& model) { after_pass(model).mul_(own); }, mean},
      {[&](Vector& model) { after_pass(model).data().mul_(own); }, mean},
      {[&](Vector& model) { after_pass(model).set_data(mine.clone()); }, mean},
      {[&](Vector& model) { model.weight.mutable_grad() = after_pass(model) * own; }, mean},
      {[&](Vector& model) {
         if (rank == ranks - 1) model.weight.mutable_grad() = mine.clone();
       },
       1},
      {[&](Vector& model) {
         after_pass(model);
         if (rank > 0) model.zero_grad();
       },
       1 / static_cast<float>(ranks)}};
  for (const auto& [route, gradient] : routes) {
    renew();
    Twins<Vector> twins(accelerator,
                        optimizer_with<torch::optim::SGD>(torch::optim::SGDOptions(0.1)));
    for (int step = 1; step <= 2; ++step) {
      route(*twins.model);
      if (step == 2) {
        EXPECT_NEAR(accelerator.clip_grad_norm_(twins.model->parameters(), 100),
                    gradient * std::sqrt(2), 1e-6);
      }
      twins.step();
      EXPECT_TRUE(close(twins.model->weight,
                        torch::full({2}, -0.1F * gradient * static_cast<float>(step)), 1e-6));
    }
  }
}

TEST_P(ToolkitReplicas, GradientsThatAllRanksClipAlikeDoNotTravelAgain) {
  if (is_sharded()) GTEST_SKIP() << "needs whole gradients";
  nn::Module model;
  const Tensor weight = model.register_parameter("weight", torch::zeros({360'000}));
  torch::optim::SGD sgd(model.parameters(), 1);
  Optimizer optimizer = accelerator.prepare(model, sgd);
  accelerator.backward(weight.sum() * (rank + 1));
  weight.grad().data().clamp_(0, 0.5);
  EXPECT_THAT(collectives_of([&] { optimizer.step(); }),
              testing::Each(testing::Not(mentions("bucket"))));
  EXPECT_TRUE(same(weight, torch::full({360'000}, -0.5F)));

  // The same values in other places are not the same.
  weight.grad().zero_()[std::int64_t{2} * rank].fill_(ranks);
  optimizer.step();
  EXPECT_TRUE(close(weight.slice(0, 0, 2 * ranks, 2), torch::full({ranks}, -1.5F), 1e-6));
}

TEST_P(ToolkitReplicas, UpdatesByHandMakeNoHostWait) {
  if (is_sharded() || device() != mock::kDevice) GTEST_SKIP() << "counts DDP on the mock";
  nn::Module model;
  const Tensor large = model.register_parameter("large", torch::zeros({100'000}));
  const Tensor small = model.register_parameter("small", torch::zeros({3}));
  accelerator.prepare(model);
  for (int step = 0; step < 6; ++step) {
    if (step == 3) mock::take_counts();
    accelerator.backward((large.sum() + small.sum()) * (rank + 1));
    for (const Tensor& parameter : {large, small}) parameter.data().sub_(parameter.grad());
    model.zero_grad();
  }
  EXPECT_EQ(mock::take_counts().host_waits, 0U);
  EXPECT_TRUE(close(large, torch::full({100'000}, -6 * mean_of_ranks_from_1()), 1e-5));
}

TEST_P(ToolkitReplicas, BuffersOfUnlikeShapesAreEachRanksOwn) {
  struct Caching : Vector {
    Tensor cache = register_buffer("cache", torch::zeros({0}));
    Tensor resized = register_buffer("resized", torch::zeros({1}));
    Tensor count = register_buffer("count", torch::zeros({}));
  };
  Twins<Caching> twins(accelerator, unit_sgd());
  Caching& model = *twins.model;
  const Tensor late = model.register_buffer("late", torch::full({2}, rank, device()));
  Tensor lonely;
  if (rank == ranks - 1) lonely = model.register_buffer("lonely", torch::ones({2}, device()));
  // In the second step the cache has one shape by chance.
  for (const int length : {100 + (3 * rank), 100}) {
    const Tensor positions = (torch::arange(length) * (rank + 0.1)).to(device());
    model.cache.set_data(positions.clone());
    model.resized.resize_({length}).fill_(length + rank);
    model.count.add_(rank + 1);
    accelerator.backward(model.dot(1, 1));
    twins.step();
    EXPECT_TRUE(same(model.cache, positions));
    EXPECT_EQ(model.resized[-1].item<float>(), length + rank);
  }
  EXPECT_EQ(model.count.item<float>(), 2);
  EXPECT_EQ(late.sum().item<std::int64_t>(), 0);

  // Between the pass and the step.
  accelerator.backward(model.dot(1, 1));
  model.count.fill_(rank + 7);
  twins.step();
  EXPECT_EQ(model.count.item<float>(), 7);
}

INSTANTIATE_TEST_SUITE_P(, ToolkitReplicas, ToolkitTest::all_strategies(), ToolkitTest::name_of);

}  // namespace
}  // namespace muster::test
