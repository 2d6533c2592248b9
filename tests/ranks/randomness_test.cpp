// What the ranks draw alike, and what each draws for itself.

#include <c10/core/impl/LocalDispatchKeySet.h>

#include "core/tensor/operator_call.h"
#include "core/tensor/storage.h"
#include "tests/ranks/toolkit.h"
#include "tests/support/datasets.h"

namespace muster::test {
namespace {

class Randomness : public RankTest {
 protected:
  void TearDown() override {
    accelerator.free_memory();
    RankTest::TearDown();
  }

  Tensor draw() { return torch::rand({8}, device()); }

  /// How many different ones the ranks have.
  int kinds_of(const Tensor& own) {
    const Tensor all = accelerator.gather(own.detach().flatten().unsqueeze(0)).cpu();
    return static_cast<int>(std::get<0>(torch::unique_dim(all, 0)).size(0));
  }

  /// Returns the noise that it drew in the middle of the forward pass.
  Tensor train(Twins<Net>& twins) {
    const Tensor hidden = twins.model->apply_block(0, input(0, 0));
    Tensor noise = torch::dropout(torch::ones_like(hidden), 0.5, /*train=*/true);
    accelerator.backward(twins.model->loss(hidden * noise, "a", {1, 2, 3}));
    twins.step();
    return noise;
  }
};

TEST_F(Randomness, IsSharedUntilTheFirstStepAndThenEachRanksOwn) {
  const auto run = [&] {
    Twins<Net> twins(accelerator);
    const auto loader = accelerator.prepare(Numbers(8));
    // None of these is training.
    const Tensor bias = twins.model->block(0).bias;
    std::ignore = (bias.clone().norm() + bias.norm()).item<float>();
    std::ignore = *loader.begin();
    {
      const torch::NoGradGuard no_grad;
      twins.model->loss(input(0, 0));
    }
    EXPECT_EQ(kinds_of(torch::randperm(50)), 1);
    const Tensor first = train(twins);
    const Tensor second = train(twins);
    EXPECT_EQ(kinds_of(first), ranks);
    EXPECT_EQ(kinds_of(second), ranks);
    EXPECT_FALSE(same(first, second));
    accelerator.free_memory();
    EXPECT_EQ(kinds_of(draw()), 1);
    return torch::stack({first, second});
  };
  EXPECT_TRUE(same(run(), run()));
}

TEST_F(Randomness, Rank0DrawsWhatAPlainProgramDoes) {
  seeded<Net>();
  const Tensor first = torch::dropout(torch::ones({5, kWidth}, device()), 0.5, /*train=*/true);
  const Tensor second = draw();
  Twins<Net> twins(accelerator);
  EXPECT_EQ(same(train(twins), first), rank == 0);
  EXPECT_EQ(same(draw(), second), rank == 0);
}

TEST_F(Randomness, EachSignOfTrainingPartsTheStreams) {
  Twins<Net> twins(accelerator);
  const auto loader = accelerator.prepare(Numbers(8));
  const auto kinds_after = [&](const std::function<Tensor()>& body) {
    torch::manual_seed(3);
    EXPECT_EQ(kinds_of(draw()), 1);
    return kinds_of(body());
  };
  const Tensor ones = torch::ones({64}, device());
  EXPECT_EQ(kinds_after([&] { return torch::dropout(ones, 0.5, /*train=*/false), draw(); }), 1);
  EXPECT_EQ(kinds_after([&] { return torch::dropout(ones, 0.5, /*train=*/true); }), ranks);
  EXPECT_EQ(kinds_after([&] { return twins.model->apply_block(0, input(0, 0)), draw(); }), ranks);
  EXPECT_EQ(kinds_after([&] {
              [[maybe_unused]] const auto batch = loader.begin();
              return draw();
            }),
            ranks);
  EXPECT_EQ(kinds_after([&] { return train(twins); }), ranks);
  EXPECT_EQ(kinds_after([&] {
              const Scope window = accelerator.accumulate();
              return draw();
            }),
            ranks);
  const Tensor loss = twins.model->loss(input(0, 0));
  EXPECT_EQ(kinds_after([&] { return accelerator.backward(loss), draw(); }), ranks);
}

TEST_F(Randomness, ASeedOfTheRanksOwnIsKept) {
  const auto own = static_cast<std::uint64_t>(rank);
  const auto first_of = [&](std::uint64_t seed) {
    torch::manual_seed(seed);
    return torch::dropout(torch::ones({5, kWidth}, device()), 0.5, /*train=*/true);
  };
  const Tensor given_before = first_of(7 + own);
  const Tensor given_after = first_of(20 + own);
  Twins<Net> twins(accelerator);
  set_seed(20, {.device_specific = true});
  EXPECT_TRUE(same(train(twins), given_after));
  torch::manual_seed(7 + own);
  accelerator.prepare(std::make_shared<nn::Module>());
  EXPECT_TRUE(same(train(twins), given_before));
}

TEST_F(Randomness, ACheckpointedBlockRepeatsItsFirstDraws) {
  Twins<Net> twins(accelerator);
  std::vector<Tensor> masks;
  const auto block = [&](const Tensor& x) {
    masks.push_back(torch::dropout(torch::ones_like(x), 0.5, /*train=*/true));
    return twins.model->apply_block(0, x * masks.back());
  };
  accelerator.backward(twins.model->loss(checkpoint(block, input(0, 0)), "a", {1, 2, 3}));
  ASSERT_EQ(masks.size(), 2U);
  EXPECT_TRUE(same(masks[0], masks[1]));
  EXPECT_EQ(kinds_of(masks[0]), ranks);
}

TEST_F(Randomness, ABroadcastDrawDropsTheSameLayersEverywhere) {
  Twins<Net> twins(accelerator);
  for (int step = 0; step < 4; ++step) {
    const Tensor chances = accelerator.broadcast(torch::rand({4}));
    std::vector<std::size_t> route;
    for (int i = 0; i < 4; ++i) {
      if (chances[i].item<float>() < 0.7) route.push_back(static_cast<std::size_t>(i));
    }
    for (int r = 0; r < ranks; ++r) {
      (twins.plain->loss(input(r, step), "a", route) / ranks).backward();
    }
    accelerator.backward(twins.model->loss(input(rank, step), "a", route));
    twins.step();
    twins.step_plain();
  }
  twins.expect_equal();
}

TEST_F(Randomness, GoesOnBitForBitFromACheckpoint) {
  struct Noisy {
    static std::size_t size() { return 60; }
    static Tensor get(std::size_t /*index*/) { return torch::rand({2}); }
  };
  // Before the first step, after one, and after a new seed.
  for (const int moment : {0, 1, 2}) {
    std::vector<Tensor> runs;
    for (const bool resumes : {false, true}) {
      Twins<Net> twins(accelerator, decaying_sgd(), resumes ? 5 : 0);
      if (resumes) std::ignore = accelerator.prepare(Noisy());
      auto loader = accelerator.prepare(Noisy(), {.num_workers = resumes ? 0U : 2U});
      if (resumes) {
        accelerator.load_state(folder());
      } else {
        for (auto batch = loader.begin(); moment > 0 && twins.optimizer.steps() < 2; ++batch) {
          train(twins);
        }
        loader.set_state({.epoch = 1, .examples = 12});
        if (moment == 2) torch::manual_seed(static_cast<std::uint64_t>(rank));
        accelerator.save_state(folder(), {.step = static_cast<std::uint64_t>(moment)});
      }
      torch::data::samplers::RandomSampler sampler(9);
      sampler.reset();
      const auto order = sampler.next(9).value();
      const Tensor before = draw();
      runs.push_back(torch::cat({torch::tensor(Ids(order.begin(), order.end())).to(before), before,
                                 train(twins).flatten(), loader.begin()->flatten()}));
      accelerator.free_memory();
    }
    EXPECT_TRUE(same(runs[0], runs[1])) << "moment " << moment;
  }
}

TEST_F(Randomness, NoOperatorIsInterceptedForItAfterTheFirstStep) {
  Twins<Net> twins(accelerator);
  train(twins);
  EXPECT_EQ(c10::impl::tls_is_dispatch_key_included(core::kInterceptKey),
            core::Provider::any_alive());
}

TEST_F(Randomness, EachRanksBatchesHaveDrawsOfTheirOwn) {
  struct Noisy {
    static std::size_t size() { return 12; }
    static Tensor get(std::size_t /*index*/) { return torch::rand({4}); }
  };
  for (const LoaderOptions& options :
       {LoaderOptions{}, LoaderOptions{.dispatch_batches = true}, LoaderOptions{.shard = false}}) {
    for (auto& batch : accelerator.prepare(Noisy(), options)) EXPECT_EQ(kinds_of(batch), ranks);
  }
}

TEST_F(Randomness, AStreamShufflesAlikeOnAllRanksDuringTraining) {
  struct Shuffled {
    void reset() { order = ids_of(torch::randperm(12)); }
    std::optional<Tensor> next() {
      if (order.empty()) return std::nullopt;
      Tensor id = torch::tensor(order.back());
      order.pop_back();
      return id;
    }
    Ids order;
  };
  Twins<Net> twins(accelerator);
  train(twins);
  Ids all;
  for (auto& batch : accelerator.prepare(Shuffled(), {.dispatch_batches = false})) {
    std::ranges::copy(ids_of(accelerator.gather_for_metrics(batch)), std::back_inserter(all));
  }
  EXPECT_THAT(all, testing::UnorderedElementsAreArray(ids_below(12)));
}

}  // namespace
}  // namespace muster::test
