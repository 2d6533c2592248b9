// Plans that the program gives, and optimizers that go by shapes, whatever the launcher was told.

#include "tests/ranks/habits.h"

namespace muster::test {
namespace {

class Plans : public RankTest {
 protected:
  /// DDP, FSDP, and hybrid sharding where there are ranks enough.
  std::vector<int> shard_sizes() const {
    if (data_ranks == 4) return {1, 2, ParallelPlan::kAllRanks};
    return {1, ParallelPlan::kAllRanks};
  }

  /// The elements that all ranks step together, in copies of the model.
  double copies_of(const nn::Module& model, torch::optim::Optimizer& optimizer) {
    std::int64_t own = 0;
    for (const Tensor& stepped : optimizer.param_groups().front().params()) own += stepped.numel();
    std::int64_t whole = 0;
    for (const Tensor& parameter : model.parameters()) whole += parameter.numel();
    return accelerator.reduce(torch::tensor(own)).item<double>() / static_cast<double>(whole);
  }
};

/// Two models that are trained in turn, each through the other.
struct Gan {
  std::shared_ptr<Net> generator = reference<Net>(1);
  std::shared_ptr<Net> critic = reference<Net>(2);
  std::unique_ptr<torch::optim::Optimizer> of_generator = decaying_sgd()(generator->parameters());
  std::unique_ptr<torch::optim::Optimizer> of_critic = decaying_sgd()(critic->parameters());

  /// On the rows of those ranks.
  void step(int first, int end, int number) const {
    const auto fake = [&](int reader) {
      return generator->apply_block(1, generator->apply_block(0, input(reader, number)));
    };
    of_critic->zero_grad();
    for (int reader = first; reader < end; ++reader) {
      ((critic->loss(input(reader, number + 50)) - (critic->loss(fake(reader).detach()) / 2)) /
       (end - first))
          .backward();
    }
    of_critic->step();
    of_generator->zero_grad();
    for (int reader = first; reader < end; ++reader) {
      (critic->loss(fake(reader)) / (end - first)).backward();
    }
    of_generator->step();
  }
};

TEST_F(Plans, AGanShardsOneModelAndReplicatesTheOther) {
  const Gan plain;
  const Gan gan;
  const Optimizer first = accelerator.prepare(gan.generator, *gan.of_generator,
                                              {.plan = {.dp_shard_size = ParallelPlan::kAllRanks}});
  const Optimizer second =
      accelerator.prepare(gan.critic, *gan.of_critic, {.plan = {.dp_shard_size = 1}});
  EXPECT_EQ(copies_of(*gan.generator, *gan.of_generator), ranks / data_ranks);
  EXPECT_EQ(copies_of(*gan.critic, *gan.of_critic), ranks);
  for (int step = 0; step < 4; ++step) {
    plain.step(0, data_ranks, step);
    gan.step(data_rank, data_rank + 1, step);
    if (step != 1) continue;
    accelerator.save_state(folder());
    gan.step(data_rank, data_rank + 1, 77);
    accelerator.load_state(folder());
  }
  expect_close(state_of(*gan.generator), state_of(*plain.generator), kTolerance);
  expect_close(state_of(*gan.critic), state_of(*plain.critic), kTolerance);
}

TEST_F(Plans, AShardSizeThatDoesNotDivideTheRanksIsRefused) {
  EXPECT_THAT([&] { accelerator.prepare(seeded<Net>(), {.plan = {.dp_shard_size = ranks + 1}}); },
              fails_with("dp_shard_size", "kAllRanks"));
}

/// Each rank's rows go their own way through two layers of experts.
struct Mixture : nn::Module {
  nn::Linear first = register_module("first", nn::Linear(kWidth, kWidth));
  nn::ModuleList experts = register_module("experts", nn::ModuleList());
  nn::Linear head = register_module("head", nn::Linear(kWidth, 3));

  Mixture() {
    for (int i = 0; i < 6; ++i) experts->push_back(nn::Linear(kWidth, kWidth));
  }

  /// No rank ever uses the last expert, and some use none.
  Tensor loss(int reader, int step) {
    Tensor x = first(input(reader, step));
    for (int turn = 0; turn < (reader + step) % 4; ++turn) {
      const auto expert = experts->ptr<nn::LinearImpl>(
          static_cast<std::size_t>(((2 * reader) + step + (turn * (reader + 2))) % 5));
      x = x + (turn == 1 ? checkpoint(expert, x) : expert->forward(x)).tanh();
    }
    return (head(x) - 1).square().mean();
  }
};

TEST_F(Plans, RanksMayUseDifferentExperts) {
  for (const int size : shard_sizes()) {
    SCOPED_TRACE(size);
    prepare_options.plan = {
        .dp_shard_size = size,
        .tensor_styles = std::vector<ModuleStyle>{{"experts.[0-3]", TensorStyle::kColumnwise}}};
    expect_like_plain<Mixture>(
        [&](Mixture& model, const Trainer& trainer, int step) {
          trainer.backward([&](int reader) {
            Tensor loss = model.loss(reader, step);
            if (reader == data_rank) accelerator.reduce(loss);
            return loss;
          });
          trainer.update([&](int reader) { return model.loss(reader, step + 5); });
        },
        habits::optimizer_for(size == 1 ? habits::Rule::kSgd : habits::Rule::kLayerwise));
  }
}

TEST_F(Plans, ExpertsAreSavedAndFreedWhileOthersStillCompute) {
  for (const int size : shard_sizes()) {
    const auto model = seeded<Mixture>();
    const TensorMap expected = state_of(*model);
    accelerator.prepare(model, {.plan = {.dp_shard_size = size,
                                         .tensor_styles = std::vector<ModuleStyle>{
                                             {"experts.*", TensorStyle::kColumnwise}}}});
    const torch::NoGradGuard no_grad;
    model->loss(data_rank, 0);
    accelerator.save_model(model, folder());
    expect_close(load_tensors(folder()), expected, 0);
    EXPECT_TRUE(
        close(model->loss(data_rank, 1), reference<Mixture>()->loss(data_rank, 1), kTolerance));
    accelerator.free_memory();
  }
}

TEST_F(Plans, ExpertsMayHaveEmptySlicesAndTakeBatchesFromRankZero) {
  const auto plain = reference<Mixture>();
  const auto model = seeded<Mixture>();
  // One block, so one rank of a tensor-parallel group has all of it.
  const std::vector<ModuleStyle> styles = {{"experts.*", TensorStyle::kColumnwise, {}, 1}};
  accelerator.prepare(
      model, {.plan = {.dp_shard_size = ParallelPlan::kAllRanks, .tensor_styles = styles}});
  const torch::NoGradGuard no_grad;
  const torch::data::datasets::TensorDataset rows(torch::arange(3 * data_ranks));
  int step = 0;
  for ([[maybe_unused]] const auto& batch :
       accelerator.prepare(rows, {.batch_size = 1, .dispatch_batches = true})) {
    const auto sums = [&](Mixture& of) {
      return of.experts->at<nn::LinearImpl>((data_rank + step) % 6).weight.cumsum(0);
    };
    EXPECT_TRUE(close(sums(*model), sums(*plain), kTolerance));
    EXPECT_TRUE(close(model->loss(data_rank, step), plain->loss(data_rank, step), kTolerance));
    ++step;
  }
  EXPECT_EQ(step, 3);
}

TEST_F(Plans, ReplicasMaySkipLayersBehindACollective) {
  const auto plain = reference<Net>();
  const auto model = seeded<Net>();
  accelerator.prepare(model, {.plan = {.dp_shard_size = 1}});
  const auto loss_of = [](Net& net, const Tensor& all, int reader) {
    return reader == 0
               ? net.loss(all, "a", {1})
               : net.loss(all, "b", {2, 3}) + net.loss(all, "c", {1}) + net.loss(all, "a", {});
  };
  std::vector<Tensor> parts;
  parts.reserve(data_ranks);
  for (int reader = 0; reader < data_ranks; ++reader) {
    parts.push_back(plain->apply_block(0, input(reader, 0)));
  }
  Tensor total = torch::zeros({}, device());
  for (int reader = 0; reader < data_ranks; ++reader) {
    total = total + loss_of(*plain, torch::cat(parts), reader);
  }
  (total / data_ranks).backward();
  const Tensor own = model->apply_block(0, input(data_rank, 0));
  accelerator.backward(
      loss_of(*model, accelerator.data_parallel_group().all_gather(own), data_rank));
  for (const std::size_t block : {0, 1}) {
    EXPECT_TRUE(
        close(model->block(block).weight.grad(), plain->block(block).weight.grad(), kTolerance));
  }
}

TEST_F(Plans, CanBePrinted) {
  const ParallelPlan plan{
      .dp_shard_size = 2,
      .tensor_styles = std::vector<ModuleStyle>{{"up", TensorStyle::kColumnwise}}};
  EXPECT_THAT(c10::str(plan), mentions("dp_shard_size = 2", "up: column-wise"));
}

TEST_F(Plans, AndSkipAnyUnitsIfThePlanSaysSo) {
  prepare_options.plan = {.dp_shard_size = ParallelPlan::kAllRanks, .may_skip_units = true};
  expect_like_plain<Net>([&](Net& model, const Trainer& trainer, int step) {
    const std::vector<std::vector<std::size_t>> routes = {{0, 1, 2, 3}, {3, 1}, {}, {2, 0, 2}};
    trainer.update([&](int reader) {
      return model.loss(input(reader, step), "a",
                        routes.at(static_cast<std::size_t>(reader + step) % 4));
    });
    const torch::NoGradGuard no_grad;
    model.block(1).weight.clamp_(-0.2, 0.2);
  });
}

/// Wide, tall and square. The gradients are small whole numbers, so that no order of adding them
/// changes a bit, which bfloat16 would magnify.
struct Matrices : nn::Module {
  nn::Linear up = register_module("up", nn::Linear(nn::LinearOptions(kWidth, 41).bias(false)));
  nn::Linear down = register_module("down", nn::Linear(nn::LinearOptions(41, kWidth).bias(false)));
  nn::Linear other = register_module("other", nn::Linear(nn::LinearOptions(9, 9).bias(false)));

  Tensor loss(int reader, int step) const {
    const auto generator =
        at::detail::createCPUGenerator(static_cast<std::uint64_t>((step * 100) + reader) + 1);
    Tensor sum = torch::zeros({}, device());
    for (const Tensor& weight : parameters()) {
      sum = sum +
            (weight *
             (12 * torch::randint(-9, 9, weight.sizes(), generator, torch::kFloat)).to(device()))
                .sum();
    }
    return sum;
  }
};

TEST_F(Plans, MuonTakesTheStepsOfOneProcess) {
  for (const int size : shard_sizes()) {
    SCOPED_TRACE(size);
    prepare_options.plan.dp_shard_size = size;
    expect_like_plain<Matrices>(
        [](Matrices& model, const Trainer& trainer, int step) {
          trainer.update([&](int reader) { return model.loss(reader, step); });
        },
        optimizer_with<Muon>(MuonOptions(0.02)));
  }
}

TEST_F(Plans, MuonResumesUnderAnotherPlan) {
  const auto train = [&](int shard_size, int first, int end) {
    const auto model = seeded<Matrices>();
    Muon muon(model->parameters(), MuonOptions(0.02).nesterov(false));
    Optimizer optimizer = accelerator.prepare(model, muon, {.plan = {.dp_shard_size = shard_size}});
    if (first > 0) accelerator.load_state(folder());
    for (int step = first; step < end; ++step) {
      accelerator.backward(model->loss(data_rank, step));
      optimizer.step();
      optimizer.zero_grad();
    }
    if (end < 6) accelerator.save_state(folder(), {.step = end});
    TensorMap state = state_of(*model);
    accelerator.free_memory();
    return state;
  };
  const TensorMap unbroken = train(1, 0, 6);
  train(ParallelPlan::kAllRanks, 0, 2);
  train(1, 2, 4);
  expect_close(train(ParallelPlan::kAllRanks, 4, 6), unbroken, kTolerance);
}

TEST_F(Plans, MuonRefusesWhatIsNoMatrix) {
  EXPECT_THAT([] { const Muon muon(seeded<Net>()->parameters()); }, fails_with("[17]", "AdamW"));
}

}  // namespace
}  // namespace muster::test
