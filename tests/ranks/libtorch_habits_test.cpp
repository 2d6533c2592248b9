// What programs that were written for plain LibTorch bring along: archives, helpers that take an
// optimizer, lists of tensors and samplers.

#include "tests/ranks/harness.h"

namespace muster::test {
namespace {

class Porting : public RankTest {
 protected:
  void plain_step(Net& net, torch::optim::Optimizer& optimizer, int step) const {
    for (int r = 0; r < data_ranks; ++r) (net.loss(input(r, step)) / data_ranks).backward();
    optimizer.step();
    optimizer.zero_grad();
  }
  void own_step(Net& net, torch::optim::Optimizer& optimizer, int step) const {
    net.loss(input(data_rank, step)).backward();
    optimizer.step();
    optimizer.zero_grad();
  }
};

TEST_F(Porting, ARunMovesInAndOutThroughArchives) {
  const auto options = torch::optim::AdamWOptions(0.01).amsgrad(true);
  const std::string weights = folder() / "model.pt";
  const std::string state = folder() / "optimizer.pt";
  const auto plain = reference<Net>();
  torch::optim::AdamW plain_adamw(plain->parameters(), options);
  for (int step = 0; step < 2; ++step) plain_step(*plain, plain_adamw, step);
  if (rank == 0) {
    torch::save(plain, weights);
    torch::save(plain_adamw, state);
  }
  accelerator.wait_for_everyone();

  const auto model = init_empty_weights([] { return std::make_shared<Net>(); });
  torch::optim::AdamW adamw(model->parameters());
  Optimizer optimizer = accelerator.prepare(model, adamw, {.weights = weights});
  torch::load(optimizer, state, torch::kCPU);
  for (int step = 2; step < 4; ++step) own_step(*model, optimizer, step);
  accelerator.save_archive(model, weights);
  accelerator.save_archive(optimizer, state);
  own_step(*model, optimizer, 4);

  auto deployed = reference<Net>(7);
  torch::optim::AdamW resumed(deployed->parameters());
  torch::load(deployed, weights, device());
  torch::load(resumed, state, device());
  plain_step(*deployed, resumed, 4);
  for (int step = 2; step < 5; ++step) plain_step(*plain, plain_adamw, step);
  expect_close(state_of(*model), state_of(*plain), kTolerance);
  expect_close(state_of(*deployed), state_of(*plain), kTolerance);
  EXPECT_THAT([&] { accelerator.save_archive(model, std::filesystem::path(weights) / "below"); },
              fails_with("model.pt"));
  accelerator.free_memory();
}

/// Its step is the program's own, so only the prepared optimizer can hold it back.
struct OwnSgd : torch::optim::SGD {
  using SGD::SGD;
  Tensor step(LossClosure /*closure*/) override {
    const torch::NoGradGuard no_grad;
    for (const auto& group : param_groups()) {
      for (const Tensor& weight : group.params()) {
        if (weight.grad().defined()) weight.sub_(group.options().get_lr() * weight.grad());
      }
    }
    return {};
  }
};

TEST_F(Porting, HelpersAndSchedulersTakeThePreparedOptimizer) {
  const auto plain = reference<Net>();
  OwnSgd plain_sgd(plain->blocks->parameters(), 0.4);
  const auto model = seeded<Net>(rank);
  OwnSgd sgd(model->blocks->parameters(), 0.4);
  accelerator.set_gradient_accumulation_steps(2);
  Optimizer optimizer = accelerator.prepare(model, sgd);
  const auto add_heads = [](Net& net, torch::optim::Optimizer& to) {
    to.add_param_group(net.heads->parameters());
    static_cast<torch::optim::SGDOptions&>(to.param_groups().at(1).options()).lr(0.2);
  };
  add_heads(*plain, plain_sgd);
  add_heads(*model, optimizer);
  EXPECT_EQ(optimizer.size(), sgd.size());
  torch::optim::StepLR plain_schedule(plain_sgd, 1, 0.5);
  torch::optim::StepLR schedule(optimizer, 1, 0.5);
  for (int step = 0; step < 3; ++step) {
    for (int batch = 0; batch < 2; ++batch) {
      const Scope window = accelerator.accumulate();
      own_step(*model, optimizer, step);
      schedule.step();
    }
    plain_step(*plain, plain_sgd, step);
    plain_schedule.step();
  }
  EXPECT_LT(sgd.param_groups()[1].options().get_lr(), 0.1);
  expect_close(state_of(*model), state_of(*plain), kTolerance);
  accelerator.free_memory();
}

/// Points that are fitted to data, and split now and then, as Gaussians are in splatting.
struct Cloud {
  explicit Cloud(int seed) {
    const auto generator = at::detail::createCPUGenerator(static_cast<std::uint64_t>(seed) + 1);
    tensors = {torch::randn({3, kWidth}, generator).to(device()).requires_grad_(),
               torch::ones({3}, device()).requires_grad_()};
    sgd.emplace(tensors, torch::optim::SGDOptions(0.05).momentum(0.5));
  }

  Tensor loss(const Tensor& x) const {
    return (x.mm(tensors[0].t()).tanh().mv(tensors[1]) - 1).square().mean();
  }
  void split() {
    for (Tensor& tensor : tensors) {
      sgd->state().erase(tensor.unsafeGetTensorImpl());
      tensor = torch::cat({tensor, tensor.slice(0, 0, 2) / 2}).detach().requires_grad_();
    }
    sgd->param_groups()[0].params() = tensors;
  }

  std::vector<Tensor> tensors;
  std::optional<torch::optim::SGD> sgd;
};

TEST_F(Porting, AListOfTensorsGrowsAndResumesAtItsNewSize) {
  Cloud plain(0);
  const auto train = [&](Cloud& cloud, Optimizer& optimizer, int first, int end) {
    for (int step = first; step < end; ++step) {
      for (int r = 0; r < data_ranks; ++r) (plain.loss(input(r, step)) / data_ranks).backward();
      cloud.loss(input(data_rank, step)).backward();
      for (Cloud* each : {&plain, &cloud}) {
        nn::utils::clip_grad_norm_(each->tensors, 0.5);
        each == &cloud ? optimizer.step() : plain.sgd->step();
        each->sgd->zero_grad();
        if (step % 3 == 1) each->split();
      }
    }
    for (const std::size_t i : {0, 1}) {
      EXPECT_TRUE(close(cloud.tensors[i], plain.tensors[i], kTolerance));
    }
  };
  {
    Cloud cloud(rank);
    Optimizer optimizer = accelerator.prepare(cloud.tensors, *cloud.sgd);
    const auto first = cloud.tensors[0].getIntrusivePtr();
    train(cloud, optimizer, 0, 6);
    EXPECT_EQ(first.use_count(), 1U) << "a tensor that was replaced is still held";
    accelerator.save_state(folder());
    accelerator.free_memory();
  }
  Cloud cloud(5);
  Optimizer optimizer = accelerator.prepare(cloud.tensors, *cloud.sgd);
  accelerator.register_for_checkpointing(
      "more", [] { return TensorMap(); }, [](const TensorMap&) {});
  EXPECT_THAT([&] { accelerator.load_state(folder()); }, fails_with("'more'"));
  EXPECT_TRUE(same(cloud.tensors[0], Cloud(5).tensors[0]));
  accelerator.free_memory();
  optimizer = accelerator.prepare(cloud.tensors, *cloud.sgd);
  EXPECT_EQ(accelerator.load_state(folder()), 6U);
  train(cloud, optimizer, 6, 9);
  EXPECT_EQ(cloud.tensors[0].size(0), 9);

  cloud.tensors.push_back(cloud.tensors[1] * 2);
  EXPECT_THAT([&] { optimizer.zero_grad(); }, fails_with("tensor 2", "detach()"));
  accelerator.free_memory();
}

TEST_F(Porting, AListsNewTensorsAreAlikeBeforeTheyTrain) {
  Cloud cloud(0);
  Optimizer optimizer = accelerator.prepare(cloud.tensors, *cloud.sgd);
  const auto draw_anew = [&] {
    cloud.tensors = Cloud(rank + 1).tensors;
    cloud.sgd->param_groups()[0].params() = cloud.tensors;
  };
  draw_anew();
  torch::optim::ReduceLROnPlateauScheduler plateau(
      *cloud.sgd, torch::optim::ReduceLROnPlateauScheduler::min, 0.5, /*patience=*/0);
  // The ranks' mean falls, though rank 0's own value rises.
  plateau.step(10);
  plateau.step(rank == 0 && ranks > 1 ? 11 : 1);
  EXPECT_EQ(cloud.sgd->param_groups()[0].options().get_lr(), 0.05);
  if (ranks > 1) {
    EXPECT_THAT([&] { cloud.loss(input(data_rank, 0)).backward(); }, fails_with("prepare(list)"));
  }

  draw_anew();
  accelerator.prepare(cloud.tensors);
  EXPECT_TRUE(same(cloud.tensors[0], Cloud(1).tensors[0]));
  accelerator.set_gradient_accumulation_steps(2);
  {
    const Scope batch = accelerator.accumulate();
    cloud.loss(input(data_rank, 0)).backward();
    optimizer.step();
    optimizer.zero_grad();
  }
  cloud.split();
  EXPECT_THAT([&] { std::ignore = accelerator.accumulate(); }, fails_with("being added up"));
  accelerator.free_memory();
}

TEST_F(Porting, ASamplerGivesOneOrderThatTheRanksDivide) {
  const torch::data::datasets::TensorDataset rows(torch::arange(20));
  const auto epoch_of = [&](auto& loader) {
    std::vector<Tensor> seen;
    for (const auto& batch : loader) {
      seen.push_back(accelerator.gather_for_metrics(batch.data).cpu());
    }
    return torch::cat(seen);
  };
  torch::manual_seed(static_cast<std::uint64_t>(rank));
  auto shuffled =
      accelerator.prepare(rows, torch::data::samplers::RandomSampler(20), {.batch_size = 3});
  const Tensor first = epoch_of(shuffled);
  EXPECT_TRUE(same(std::get<0>(first.sort()), torch::arange(20)));
  EXPECT_FALSE(same(epoch_of(shuffled), first));
  shuffled.set_epoch(0);
  EXPECT_TRUE(same(epoch_of(shuffled), first));

  const Tensor weights = torch::zeros({20});
  weights[4] = 1;
  weights[19] = 3;
  auto weighted = accelerator.prepare(rows, WeightedRandomSampler(weights, 2000),
                                      {.batch_size = 100, .num_workers = 1});
  const Tensor counts = epoch_of(weighted).bincount();
  EXPECT_EQ((counts[4] + counts[19]).item<int>(), 2000);
  EXPECT_NEAR(counts[4].item<int>(), 500, 100);
  auto once = accelerator.prepare(rows, WeightedRandomSampler(weights, 2, /*replacement=*/false));
  EXPECT_EQ(epoch_of(once).prod().item<int>(), 4 * 19);

  EXPECT_THAT(
      [&] {
        std::ignore = accelerator.prepare(rows, torch::data::samplers::SequentialSampler(21));
      },
      fails_with("index 20", "20 examples"));
  if (ranks == 1) return;
  const torch::data::samplers::DistributedSequentialSampler own(20, ranks, rank);
  EXPECT_THAT([&] { std::ignore = accelerator.prepare(rows, own); },
              fails_with("not a distributed one"));
}

}  // namespace
}  // namespace muster::test
