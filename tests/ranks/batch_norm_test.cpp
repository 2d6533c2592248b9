// Batch norms equal those of one process on the whole batch.

#include "runtime/replicas/batch_norm.h"
#include "tests/mock/counts.h"
#include "tests/ranks/toolkit.h"

namespace muster::test {
namespace {

/// Each kind of stock batch norm. Under the tests' settings its blocks are units.
struct NormZoo : nn::Module {
  static constexpr std::int64_t kChannels = 4;

  nn::Sequential first =
      register_module("0", nn::Sequential(nn::Linear(kWidth, 24), nn::BatchNorm1d(24), nn::Tanh()));
  nn::BatchNorm2d planes =
      register_module("1", nn::BatchNorm2d(nn::BatchNormOptions(kChannels).momentum(std::nullopt)));
  nn::BatchNorm3d cubes = register_module(
      "2", nn::BatchNorm3d(nn::BatchNormOptions(kChannels).track_running_stats(false)));
  nn::BatchNorm1d bare = register_module(
      "3",
      nn::BatchNorm1d(nn::BatchNormOptions(kChannels).affine(false).track_running_stats(false)));
  nn::Linear head = register_module("4", nn::Linear(24, 9));

  /// A sum over the rows, of which there may be none.
  Tensor loss_after_first(Tensor x) {
    const std::int64_t rows = x.size(0);
    x = planes(x.view({rows, kChannels, 2, 3})).tanh();
    x = cubes(x.view({rows, kChannels, 1, 2, 3})).tanh();
    x = bare(x.view({rows, kChannels, 6}));
    return (head(x.view({rows, 24})).to(torch::kFloat) - 1).square().sum() / 100;
  }
  Tensor loss(const Tensor& x) { return loss_after_first(first->forward(x)); }
};

class ToolkitBatchNorm : public ToolkitTest {
 protected:
  /// They are uneven. In step 1 the last rank has none, and in step 2 the first has one.
  Tensor rows_of(int r, int step) const {
    if (step == 2 && r == 0 && ranks > 1) return input(r, step).narrow(0, 0, 1);
    const bool has_none = step == 1 && r > 0 && r == ranks - 1;
    return (input(r, step) + r).narrow(0, 0, has_none ? 0 : 5 - (r % 3));
  }
  Tensor all_rows(int step) const {
    std::vector<Tensor> parts;
    parts.reserve(static_cast<std::size_t>(ranks));
    for (int r = 0; r < ranks; ++r) parts.push_back(rows_of(r, step));
    return torch::cat(parts);
  }

  nn::BatchNorm1d prepared_norm() {
    nn::BatchNorm1d norm(kWidth);
    // So that the pattern of ignored modules finds one.
    norm->register_module("1", nn::Identity());
    accelerator.prepare(norm);
    return norm;
  }

  void expect_like_one_process(const std::function<Tensor(NormZoo&, const Tensor&)>& loss,
                               const std::function<Tensor(NormZoo&, const Tensor&)>& plain_loss) {
    Twins<NormZoo> twins(accelerator);
    for (int step = 0; step < 3; ++step) {
      (plain_loss(*twins.plain, all_rows(step)) / ranks).backward();
      twins.step_plain();
      accelerator.backward(loss(*twins.model, rows_of(rank, step)));
      twins.step();
    }
    twins.expect_equal();
  }
};

TEST_P(ToolkitBatchNorm, TrainsAsOneProcessOnUnevenAndEmptyBatches) {
  expect_like_one_process(&NormZoo::loss, &NormZoo::loss);
}

// Its own loss is no number, as the mean over no labels is.
TEST_P(ToolkitBatchNorm, RowsOfNoWeightStillCountInOtherRanksLosses) {
  if (ranks == 1) GTEST_SKIP() << "needs two ranks";
  const auto own_loss = [](const Tensor& out, int r) {
    return (out - 1).square().sum() / (r == 0 ? 0 : 100);
  };
  for (const bool gathers : {false, true}) {
    Twins<NormZoo> twins(accelerator);
    const auto features = [&](NormZoo& net, const Tensor& x) {
      return net.head(gathers ? net.first->at<nn::LinearImpl>(0).forward(x)
                              : net.first->forward(x));
    };
    for (int step = 0; step < 2; ++step) {
      std::vector<Tensor> parts(static_cast<std::size_t>(ranks));
      for (int r = 0; Tensor& part : parts) part = input(r++, step);
      const Tensor all = features(*twins.plain, torch::cat(parts));
      for (int r = 1; r < ranks; ++r) {
        const Tensor out = all.chunk(ranks)[r] + (gathers ? all.mean(0) : all.new_zeros({}));
        (own_loss(out, r) / (ranks - 1)).backward({}, /*retain_graph=*/true);
      }
      twins.step_plain();

      const Scope batch = accelerator.accumulate(rank == 0 ? 0 : 1);
      Tensor out = features(*twins.model, input(rank, step));
      if (gathers) out = out + accelerator.data_parallel_group().all_gather(out).mean(0);
      accelerator.backward(own_loss(out, rank));
      twins.step();
    }
    twins.expect_equal();
    accelerator.free_memory();
  }
}

TEST_P(ToolkitBatchNorm, AFillersRowsGetTheGradientsOfRanksThatGatherThem) {
  if (ranks == 1) GTEST_SKIP() << "needs two ranks";
  constexpr double kEpsilon = 1e-5;
  const auto loss_of = [](const Tensor& own, const Tensor& all) {
    return own.matmul(all.t()).div(kWidth).exp().mean();
  };
  Twins<Net> twins(accelerator);
  std::vector<Tensor> parts(static_cast<std::size_t>(ranks));
  for (int r = 0; Tensor& part : parts) part = input(r++, 0);
  const Tensor hidden = twins.plain->apply_block(0, torch::cat(parts));
  const Tensor real = hidden.slice(0, parts.front().size(0));
  const Tensor all = (hidden - real.mean(0)) / (real.var(0, /*unbiased=*/false) + kEpsilon).sqrt();
  loss_of(all.slice(0, parts.front().size(0)), all).backward();
  twins.step_plain();

  const Scope batch = accelerator.accumulate(rank == 0 ? 0 : 1);
  const Tensor own = detail::synchronised_batch_norm(
      {twins.model->apply_block(0, input(rank, 0)), {}, {}, {}, {}, 0, kEpsilon},
      {&process_group, "a test", rank > 0});
  accelerator.backward(loss_of(own, accelerator.data_parallel_group().all_gather(own)));
  twins.step();
  twins.expect_equal();
}

TEST_P(ToolkitBatchNorm, TakesOneValueForEachChannelFromEachRank) {
  if (ranks == 1) GTEST_SKIP() << "needs two ranks";
  const auto make = [] {
    const nn::BatchNormOptions options(kWidth);
    return nn::Sequential(
        nn::BatchNorm2d(nn::BatchNormOptions(options).momentum(std::nullopt)),
        nn::BatchNorm2d(nn::BatchNormOptions(options).track_running_stats(false)));
  };
  nn::Sequential plain = make();
  plain->to(device());
  nn::Sequential model = make();
  accelerator.prepare(model);
  for (int step = 0; step < 2; ++step) {
    const Tensor all = input(0, step).narrow(0, 0, ranks).view({ranks, kWidth, 1, 1});
    EXPECT_TRUE(close(model->forward(all.narrow(0, rank, 1)),
                      plain->forward(all).narrow(0, rank, 1), kTolerance));
  }
  expect_close(state_of(*model), state_of(*plain), kTolerance);
  EXPECT_TRUE(model[0]->is_training());
  EXPECT_FALSE(model[1]->as<nn::BatchNorm2d>()->options.track_running_stats());
}

TEST_P(ToolkitBatchNorm, WorksInACheckpointedBlock) {
  expect_like_one_process(
      [](NormZoo& net, const Tensor& x) { return net.loss_after_first(checkpoint(net.first, x)); },
      &NormZoo::loss);
}

TEST_P(ToolkitBatchNorm, RefusesToRepeatAPassThatItDidNotSynchronise) {
  if (ranks == 1) GTEST_SKIP() << "needs two ranks";
  nn::BatchNorm1d norm = prepared_norm();
  const Tensor x = rows_of(rank, 0).requires_grad_();
  x.register_hook([&](const Tensor& gradient) {
    const torch::AutoGradMode with_graph(true);
    norm(gradient);
  });
  EXPECT_THAT([&] { accelerator.backward(x.sum()); }, fails_with("muster::checkpoint"));
}

TEST_P(ToolkitBatchNorm, HasSecondDerivatives) {
  const auto with_penalty = [](NormZoo& net, const Tensor& rows) {
    const Tensor x = rows.clone().requires_grad_();
    const Tensor loss = net.loss(x);
    return loss + torch::autograd::grad({loss}, {x}, {}, true, true).front().square().sum();
  };
  expect_like_one_process(with_penalty, with_penalty);
}

TEST_P(ToolkitBatchNorm, SharesStatisticsUnderNoSyncAndWithHeadsThatSomeRanksSkip) {
  if (is_sharded()) GTEST_SKIP() << "a unit must have gradients on all ranks";
  Twins<NormZoo> twins(accelerator);
  for (int step = 0; step < 4; ++step) {
    const Tensor all = twins.plain->first->forward(all_rows(step));
    const Tensor of_rank_0 = all.narrow(0, 0, rows_of(0, step).size(0));
    ((all.sin().sum() + twins.plain->head(of_rank_0).mean()) / ranks).backward();
    const Scope kept_back = step % 2 == 0 ? accelerator.no_sync() : Scope();
    const Tensor own = twins.model->first->forward(rows_of(rank, step));
    accelerator.backward(rank == 0 ? own.sin().sum() + twins.model->head(own).mean()
                                   : own.sin().sum());
    if (step % 2 == 0) continue;
    twins.step_plain();
    twins.step();
  }
  twins.expect_equal();
}

TEST_P(ToolkitBatchNorm, LeavesOutABatchThatOnlyFillsAGap) {
  struct Table : torch::data::Dataset<Table> {
    explicit Table(Tensor all) : rows(std::move(all)) {}
    torch::data::Example<> get(std::size_t index) override {
      const Tensor row = rows[static_cast<std::int64_t>(index)];
      return {row, row};
    }
    std::optional<std::size_t> size() const override { return rows.size(0); }
    Tensor rows;
  };
  // Rank 0 alone has a second batch.
  const auto table_of = [](int r) {
    return r == 0 ? torch::cat({input(0, 0), input(0, 1)}) : input(r, 0) + r;
  };
  const auto mean_loss = [](NormZoo& net, const Tensor& x) { return net.loss(x) / x.size(0); };
  Twins<NormZoo> twins(accelerator);
  for (const std::int64_t first : {0, 5}) {
    std::vector<Tensor> parts;
    parts.reserve(static_cast<std::size_t>(ranks));
    for (int r = 0; r < ranks; ++r) parts.push_back(table_of(r).slice(0, first, first + 5));
    mean_loss(*twins.plain, torch::cat(parts)).backward();
    twins.step_plain();
  }
  const auto loader =
      accelerator.prepare(Table(table_of(rank).cpu()), {.batch_size = 5, .shard = false});
  for (auto& batch : accelerator.join_uneven_inputs(loader)) {
    accelerator.backward(mean_loss(*twins.model, batch.data));
    twins.step();
  }
  twins.expect_equal();
}

TEST_P(ToolkitBatchNorm, TakesHalvesAsLibTorchDoes) {
  renew({.mixed_precision = MixedPrecision::kBf16});
  nn::BatchNorm1d plain(kWidth);
  plain->to(device());
  nn::BatchNorm1d norm = prepared_norm();
  const Tensor all = all_rows(0).to(torch::kBFloat16).requires_grad_();
  const Tensor own = rows_of(rank, 0).to(torch::kBFloat16).requires_grad_();
  const Tensor expected = plain(all);
  const Tensor actual = norm(own);
  expected.to(torch::kFloat).sin().sum().backward();
  accelerator.backward(actual.to(torch::kFloat).sin().sum());
  std::int64_t first = 0;
  for (int r = 0; r < rank; ++r) first += rows_of(r, 0).size(0);
  // One last place of a bf16 number below 4.
  EXPECT_TRUE(close(actual, expected.narrow(0, first, own.size(0)), 0x1p-6));
  EXPECT_TRUE(close(own.grad(), all.grad().narrow(0, first, own.size(0)), 0x1p-6));
  expect_close(state_of(*norm), state_of(*plain), kTolerance);
}

TEST_P(ToolkitBatchNorm, GoesByARanksOwnRowsWhereItMayBeAlone) {
  Twins<NormZoo> twins(accelerator);
  const Tensor x = rows_of(rank, 0);
  const auto expect_own = [&] {
    EXPECT_TRUE(close(twins.model->loss(x), twins.plain->loss(x), kTolerance));
  };
  accelerator.run_uneven([&] {
    for (int i = 0; i <= rank; ++i) expect_own();
  });
  {
    const Scope whole = accelerator.full_weights(twins.model);
    if (rank == 0) {
      {
        const torch::NoGradGuard no_grad;
        expect_own();
      }
      twins.model->eval();
      twins.plain->eval();
      expect_own();
      {
        const c10::InferenceMode inference;
        expect_own();
      }
      twins.model->train();
      twins.plain->train();
    }
  }
  accelerator.local_sgd(2, expect_own);
  accelerator.free_memory();
  EXPECT_FALSE(twins.model->bare->running_mean.defined());
}

TEST_P(ToolkitBatchNorm, MakesNoHostWait) {
  if (device() != mock::kDevice || GetParam().ends_with("offload")) GTEST_SKIP() << "counts waits";
  nn::BatchNorm1d norm = prepared_norm();
  const Tensor x = rows_of(rank, 0).requires_grad_();
  mock::take_counts();
  accelerator.backward(norm(x).sin().sum());
  EXPECT_EQ(mock::take_counts().host_waits, 0U);
}

INSTANTIATE_TEST_SUITE_P(, ToolkitBatchNorm, ToolkitTest::all_strategies(), ToolkitTest::name_of);

}  // namespace
}  // namespace muster::test
