// Each case holds for one process, DDP and FSDP alike.

#include "tests/ranks/harness.h"

namespace muster::test {
namespace {

namespace optim = torch::optim;

class Training : public RankTest {
 protected:
  static void ordinary_step(Net& net, const Trainer& trainer, int step) {
    trainer.update([&](int r) { return net.loss(input(r, step)); });
  }
};

TEST_F(Training, WithEachOfLibTorchsOptimizers) {
  for (const MakeOptimizer& make :
       {optimizer_with<optim::AdamW>(optim::AdamWOptions(1e-2).weight_decay(0.5)),
        optimizer_with<optim::Adam>(optim::AdamOptions(1e-2).weight_decay(0.1).amsgrad(true)),
        optimizer_with<optim::SGD>(optim::SGDOptions(0.1)),
        optimizer_with<optim::SGD>(optim::SGDOptions(0.1).momentum(0.9).nesterov(true)),
        optimizer_with<optim::RMSprop>(
            optim::RMSpropOptions(1e-3).eps(1e-4).momentum(0.5).centered(true)),
        optimizer_with<optim::Adagrad>(
            optim::AdagradOptions(0.1).initial_accumulator_value(0.3))}) {
    expect_like_plain<Net>(ordinary_step, make);
  }
}

TEST_F(Training, WithAnOptimizerOfTheUsersOwn) {
  struct Clamping : optim::SGD, ElementWise {
    using SGD::SGD;
    Tensor step(LossClosure /*closure*/) override {
      for (const Tensor& parameter : param_groups().front().params()) {
        if (!parameter.grad().defined()) continue;
        const Tensor update = parameter.grad().clone().clamp_(-0.01, 0.01);
        parameter.data().copy_(parameter.data() -
                               torch::where(update > 0, update, update.square()));
      }
      return {};
    }
  };
  expect_like_plain<Net>(ordinary_step, optimizer_with<Clamping>(0.1));
}

TEST_F(Training, WithLbfgsAndItsLineSearch) {
  const auto options = optim::LBFGSOptions(1).max_iter(4).line_search_fn("strong_wolfe");
  const auto loss_of = [](Net& net, int r) { return net.loss(input(r, 0).to(torch::kDouble)); };
  const auto plain = reference<Net>();
  const auto model = seeded<Net>();
  plain->to(torch::kDouble);
  model->to(torch::kDouble);
  optim::LBFGS plain_lbfgs(plain->parameters(), options);
  optim::LBFGS lbfgs(model->parameters(), options);
  Optimizer optimizer = accelerator.prepare(model, lbfgs);
  for (int step = 0; step < 2; ++step) {
    const Tensor expected = plain_lbfgs.step([&] {
      plain_lbfgs.zero_grad();
      Tensor loss = torch::zeros({}, torch::dtype(torch::kDouble).device(device()));
      for (int r = 0; r < ranks; ++r) loss = loss + loss_of(*plain, r) / ranks;
      loss.backward();
      return loss;
    });
    const Tensor actual = optimizer.step([&] {
      optimizer.zero_grad();
      Tensor loss = loss_of(*model, rank);
      accelerator.backward(loss);
      return loss;
    });
    EXPECT_TRUE(close(actual, expected, 1e-9));
  }
  expect_close(state_of(*model), state_of(*plain), 1e-9);
}

TEST_F(Training, GroupsKeepTheirOptionsAndFollowLaterChanges) {
  const MakeOptimizer two_groups = [](const std::vector<Tensor>& all) {
    std::vector<optim::OptimizerParamGroup> groups;
    groups.emplace_back(
        std::vector(all.begin(), all.begin() + 3),
        std::make_unique<optim::AdamWOptions>(optim::AdamWOptions(0.02).weight_decay(0.9)));
    groups.emplace_back(std::vector(all.begin() + 3, all.end() - 6));
    return std::make_unique<optim::AdamW>(groups, 0.005);
  };
  expect_like_plain<Net>(
      [](Net& net, const Trainer& trainer, int step) {
        if (step == 0) trainer.optimizer.add_param_group(net.heads->parameters());
        ordinary_step(net, trainer, step);
        optim::OptimizerOptions& options = trainer.optimizer.param_groups().front().options();
        options.set_lr(options.get_lr() / 2);
      },
      two_groups);
}

TEST_F(Training, ParametersThatSomeOrAllRanksLeaveUnused) {
  // Nobody uses head c, so its weights must not decay.
  expect_like_plain<Net>([](Net& net, const Trainer& trainer, int step) {
    trainer.update(
        [&](int r) { return net.loss(input(r, step), (r + step) % 3 == 0 ? "a" : "b"); });
  });
}

TEST_F(Training, AnOrderOfBlocksThatChangesRepeatsAndSkips) {
  const std::vector<std::vector<std::size_t>> routes = {
      {0, 1, 2, 3}, {0, 1, 3}, {3, 1, 1, 0, 3}, {0, 1, 2, 3}};
  expect_like_plain<Net>([&](Net& net, const Trainer& trainer, int step) {
    trainer.update([&](int r) {
      return net.loss(input(r, step), "a", routes[static_cast<std::size_t>(step)]);
    });
  });
}

TEST_F(Training, DifferentExpertsInsideOneBlock) {
  struct Experts : nn::Module {
    nn::ModuleList layers = register_module("layers", nn::ModuleList());
    Experts() {
      for (int i = 0; i < 3; ++i) {
        const auto layer = std::make_shared<nn::Module>("Layer");
        for (const char* name : {"0", "1"}) layer->register_module(name, nn::Linear(11, 11));
        layers->push_back(layer);
      }
    }
  };
  expect_like_plain<Experts>([](Experts& net, const Trainer& trainer, int step) {
    trainer.update([&](int r) {
      Tensor x = input(r, step).slice(1, 0, 11);
      int choice = r + step;
      for (const auto& layer : *net.layers) {
        x = layer->children()[choice++ % 2]->as<nn::Linear>()->forward(x).tanh();
      }
      return x.sum();
    });
  });
}

TEST_F(Training, GradientsAddUpUntilTheyAreClearedInAnyOfTheUsualWays) {
  expect_like_plain<Net>([](Net& net, const Trainer& trainer, int step) {
    trainer.backward([&](int r) { return net.loss(input(r, step), "a"); });
    trainer.backward([&](int r) { return net.loss(input(r, step + 10), "b"); });
    trainer.step();
    if (step == 0) net.zero_grad();
    if (step == 1) net.zero_grad(false);
    if (step == 2) trainer.zero_grad(false);
  });
}

TEST_F(Training, EvaluationBetweenBackwardAndStepLeavesNothingStale) {
  expect_like_plain<Net>([](Net& net, const Trainer& trainer, int step) {
    trainer.backward([&](int r) { return net.loss(input(r, step)); });
    {
      const c10::InferenceMode inference;
      net.loss(input(0, 0), "a", {1, 0});
    }
    trainer.step();
    trainer.zero_grad(true);
  });
}

TEST_F(Training, FrozenBlocksAndOnesThatThawLater) {
  struct PartlyFrozen : Net {
    PartlyFrozen() {
      for (const Tensor& parameter :
           {block(0).weight, block(1).weight, block(1).bias, block(2).bias}) {
        parameter.set_requires_grad(false);
      }
    }
  };
  expect_like_plain<PartlyFrozen>([](PartlyFrozen& net, const Trainer& trainer, int step) {
    if (step == 2) net.block(1).weight.set_requires_grad(true);
    if (step == 3) net.block(3).weight.set_requires_grad(false);
    ordinary_step(net, trainer, step);
  });
}

TEST_F(Training, AWeightTiedAcrossBlocks) {
  struct Tied : Net {
    Tied() { tie_weights(block(3), block(3).weight, block(0).weight); }
  };
  expect_like_plain<Tied>(ordinary_step);
}

TEST_F(Training, OddTensors) {
  struct Odd : nn::Module {
    Tensor scalar = register_parameter("scalar", torch::randn({}));
    Tensor nothing = register_parameter("nothing", torch::randn({0, 3}));
    Tensor wide = register_parameter("wide", torch::randn({kWidth}, torch::kDouble));
    Tensor columns = register_parameter("columns", torch::randn({kWidth, kWidth}).t());
    Tensor slice = register_parameter("slice", torch::randn({3, kWidth})[1]);
    Tensor counts = register_parameter("counts", torch::randint(5, {kWidth}), false);
    Tensor positions = register_buffer("positions", torch::randn({kWidth}).expand({5, kWidth}));
    nn::Embedding table = register_module(
        "table", nn::Embedding(nn::EmbeddingOptions(30, kWidth).sparse(device() != mock::kDevice)));
  };
  expect_like_plain<Odd>(
      [](Odd& odd, const Trainer& trainer, int step) {
        trainer.update([&](int r) {
          const Tensor x = input(r, step).matmul(odd.columns) + odd.positions +
                           odd.table(torch::tensor({r + step}, device()));
          return (torch::cat({x * odd.wide + odd.counts, odd.slice.unsqueeze(0)}).sin() *
                  odd.scalar)
                     .mean() +
                 odd.nothing.sum();
        });
      },
      optimizer_with<optim::SGD>(optim::SGDOptions(0.1)));
}

TEST_F(Training, AGradientPenalty) {
  expect_like_plain<Net>([](Net& net, const Trainer& trainer, int step) {
    trainer.update([&](int r) {
      const Tensor x = input(r, step).requires_grad_();
      const Tensor loss = net.loss(x);
      return loss + 100 * torch::autograd::grad({loss}, {x}, {}, true, true).front().square().sum();
    });
  });
}

/// Activation checkpointing as users write it: the block runs again inside a nested backward pass.
struct Recompute : torch::autograd::Function<Recompute> {
  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& x,
                        std::int64_t index) {
    context->save_for_backward({x});
    context->saved_data["index"] = index;
    return net->apply_block(static_cast<std::size_t>(index), x);
  }
  static std::vector<Tensor> backward(torch::autograd::AutogradContext* context,
                                      const std::vector<Tensor>& gradients) {
    const c10::AutoGradMode with_grad(true);
    const Tensor x = context->get_saved_variables().front().detach().requires_grad_();
    net->apply_block(static_cast<std::size_t>(context->saved_data["index"].toInt()), x)
        .backward(gradients.front());
    return {x.grad(), Tensor()};
  }
  static inline Net* net = nullptr;
};

TEST_F(Training, NestedBackwardPassesThatReachAParameterTwice) {
  expect_like_plain<Net>([](Net& net, const Trainer& trainer, int step) {
    Recompute::net = &net;
    trainer.update([&](int r) {
      Tensor x = net.apply_block(0, input(r, step));
      for (const std::int64_t index : {3, 1, 2, 3}) x = Recompute::apply(x, index);
      return net.loss(x, "a", {});
    });
  });
}

TEST_F(Training, ChangesInPlaceBetweenSteps) {
  expect_like_plain<Net>([](Net& net, const Trainer& trainer, int step) {
    ordinary_step(net, trainer, step);
    const torch::NoGradGuard no_grad;
    for (const Tensor& parameter : net.parameters()) parameter.clamp_(-0.15, 0.15);
    net.block(1).weight[step].fill_(0.5);
  });
}

TEST_F(Training, LibTorchsOwnBackwardAndStepWorkToo) {
  const auto plain = reference<Net>();
  const auto model = seeded<Net>();
  optim::SGD plain_sgd(plain->parameters(), 0.1);
  optim::SGD sgd(model->parameters(), 0.1);
  const Optimizer unused = accelerator.prepare(model, sgd);
  for (int step = 0; step < 3; ++step) {
    for (int r = 0; r < ranks; ++r) (plain->loss(input(r, step)) / ranks).backward();
    model->loss(input(rank, step)).backward();
    model->loss(input(0, 0), "a", {0});  // Leaves the first block gathered across the step.
    for (optim::SGD* optimizer : {&plain_sgd, &sgd}) {
      optimizer->step();
      optimizer->zero_grad();
    }
  }
  expect_close(state_of(*model), state_of(*plain), kTolerance);
}

TEST_F(Training, GoesOnAfterABackwardPassThatThrew) {
  expect_like_plain<Net>([](Net& net, const Trainer& trainer, int step) {
    const auto broken = [&](int r) {
      const Tensor x = net.apply_block(0, input(r, step));
      x.register_hook([](const Tensor&) { throw std::runtime_error("on purpose"); });
      return net.loss(x, "b", {1, 2});
    };
    EXPECT_ANY_THROW(trainer.backward(broken));
    trainer.zero_grad(true);
    ordinary_step(net, trainer, step);
  });
}

TEST_F(Training, ClippingUsesTheNormOfAllShardsOnce) {
  nn::Module model;
  const Tensor weight = model.register_parameter("weight", torch::zeros({100}));
  model.register_parameter("tied", weight);
  optim::SGD sgd(model.parameters(), 1);
  Optimizer optimizer = accelerator.prepare(model, sgd);
  accelerator.backward(3 * weight[0] + 4 * weight[99]);
  EXPECT_NEAR(accelerator.clip_grad_norm_(model.parameters(), 10, INFINITY), 4, 1e-6);
  EXPECT_NEAR(accelerator.clip_grad_norm_(model.parameters(), 10, 1), 7, 1e-6);
  EXPECT_NEAR(accelerator.clip_grad_norm_(model.parameters(), 1), 5, 1e-6);
  optimizer.step();
  EXPECT_NEAR(weight[0].item<double>(), -0.6, 1e-6);
  EXPECT_NEAR(weight[99].item<double>(), -0.8, 1e-6);
}

TEST_F(Training, BuffersFollowRankZeroEvenWithTwoForwardPassesAhead) {
  const auto make = [] {
    torch::manual_seed(0);
    return nn::Sequential(nn::Linear(kWidth, kWidth), nn::BatchNorm1d(kWidth));
  };
  nn::Sequential plain = make();
  plain->to(device());
  nn::Sequential model = make();
  accelerator.prepare(model, {.sync_batch_norm = false});
  const Tensor first = model->forward(input(rank, 0)).exp().sum();
  const Tensor second = model->forward(input(rank, 1)).exp().sum();
  accelerator.backward(first);
  accelerator.backward(second);
  for (const int step : {0, 1}) plain->forward(input(0, step));
  expect_close(state_of(*model), state_of(*plain), 0);
}

TEST_F(Training, AStepBetweenForwardAndBackwardIsAnErrorAsInLibTorch) {
  const auto model = seeded<Net>();
  optim::Adam adam(model->parameters(), 0.1);
  Optimizer optimizer = accelerator.prepare(model, adam);
  const Tensor loss = model->loss(input(rank, 0));
  accelerator.backward(loss, /*retain_graph=*/true);
  optimizer.step();
  EXPECT_THAT([&] { accelerator.backward(loss); },
              testing::ThrowsMessage<std::exception>(mentions("modified by an inplace operation")));
}

TEST_F(Training, WhatWouldLetTheRanksDriftApartIsRefused) {
  if (ranks == 1) GTEST_SKIP() << "needs two ranks";
  EXPECT_THAT([&] { accelerator.backward(reference<Net>()->loss(input(rank, 0))); },
              fails_with("no prepared model"));
  const nn::Sequential model(nn::Embedding(nn::EmbeddingOptions(5, 3).max_norm(1)));
  EXPECT_THAT([&] { accelerator.prepare(model); }, fails_with("model.0", "max_norm"));
}

TEST_F(Training, MistakesThatWouldTrainTheWrongThingAreErrors) {
  optim::SGD stray({torch::ones({7}, torch::requires_grad())}, 0.1);
  EXPECT_THAT([&] { std::ignore = accelerator.prepare(stray); },
              fails_with("[7]", "no prepared model"));
  const auto model = seeded<Net>();
  accelerator.prepare(model);
  accelerator.prepare(model);

  optim::SGD twice({optim::OptimizerParamGroup(model->parameters()),
                    optim::OptimizerParamGroup(model->heads->parameters())},
                   0.1);
  EXPECT_THAT([&] { std::ignore = accelerator.prepare(twice); }, fails_with("two groups"));
  EXPECT_THAT([&] { accelerator.prepare(model, {.weights = "late"}); },
              fails_with("prepared already"));

  if (accelerator.distributed_type() == DistributedType::kSingle) return;
  model->to(torch::kDouble);
  EXPECT_THAT([&] { accelerator.backward(model->loss(input(0, 0).to(torch::kDouble))); },
              fails_with("before prepare()"));
}

}  // namespace
}  // namespace muster::test
