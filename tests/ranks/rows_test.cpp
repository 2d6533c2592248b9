// Each row counts once in the gradient, however the program comes by it.

#include <fmt/format.h>

#include "tests/ranks/toolkit.h"
#include "tests/support/datasets.h"

namespace muster::test {
namespace {

namespace samplers = torch::data::samplers;
using RowSet = torch::data::datasets::TensorDataset;

Tensor random_rows(std::int64_t count, std::uint64_t seed = 1) {
  return torch::randn({count, kWidth}, at::detail::createCPUGenerator(seed));
}

class LastBatch : public RankTest {
 protected:
  static constexpr std::int64_t kEach = 4;

  void TearDown() override {
    accelerator.free_memory();
    RankTest::TearDown();
  }

  const std::int64_t global = kEach * ranks;
};

TEST_F(LastBatch, TrainsLikeOneProcessOnTheRealExamples) {
  for (const std::int64_t count : {std::int64_t{3}, global + 1, (3 * global) - 3}) {
    for (const LoaderOptions& options :
         {LoaderOptions{.batch_size = kEach},
          LoaderOptions{.batch_size = kEach, .dispatch_batches = true, .num_workers = 2}}) {
      SCOPED_TRACE(fmt::format("{} rows, {} workers", count, options.num_workers));
      const Tensor rows = random_rows(count);
      Twins<Net> twins(accelerator);
      const auto loader = accelerator.prepare(RowSet(rows), options);
      for (int epoch = 0; epoch < 2; ++epoch) {
        for (const Tensor& batch : rows.split(global)) {
          twins.plain->loss(batch.to(device())).backward();
          twins.step_plain();
        }
        for (auto& batch : loader) {
          accelerator.backward(twins.model->loss(batch.data));
          twins.step();
        }
      }
      twins.expect_equal();
      accelerator.free_memory();
    }
  }
}

TEST_F(LastBatch, AndEveryOtherCountsOnceInAGlobalBatchThatTheRanksDoNotDivide) {
  const Tensor rows = random_rows(17);
  for (const std::int64_t total : {2, 7}) {
    Twins<Net> twins(accelerator);
    for (const Tensor& batch : rows.split(total)) {
      twins.plain->loss(batch.to(device())).backward();
      twins.step_plain();
    }
    for (auto& batch : accelerator.prepare(RowSet(rows), {.global_batch_size = total})) {
      accelerator.backward(twins.model->loss(batch.data));
      twins.step();
    }
    twins.expect_equal();
    accelerator.free_memory();
  }
}

TEST_F(LastBatch, CountsOnceUnderAccumulation) {
  accelerator.set_gradient_accumulation_steps(2);
  for (const std::int64_t count : {global + 1, (3 * global) - 3, (4 * global) - 1}) {
    for (const bool is_weighted : {false, true}) {
      SCOPED_TRACE(fmt::format("{} rows, weighted {}", count, is_weighted));
      const Tensor rows = random_rows(count);
      Twins<Net> twins(accelerator);
      for (const Tensor& window : rows.to(device()).split(2 * global)) {
        const auto batches = is_weighted ? std::vector{window} : window.split(global);
        for (const Tensor& batch : batches) {
          (twins.plain->loss(batch) / std::ssize(batches)).backward();
        }
        twins.step_plain();
      }
      for (auto& batch : accelerator.prepare(RowSet(rows), {.batch_size = kEach})) {
        const Scope window =
            is_weighted ? accelerator.accumulate(batch.data.size(0)) : accelerator.accumulate();
        accelerator.backward(twins.model->loss(batch.data));
        twins.step();
      }
      twins.expect_equal();
      accelerator.free_memory();
    }
  }
}

TEST_F(LastBatch, MayBeFetchedInsideAccumulate) {
  const Tensor rows = random_rows(global + 1);
  Twins<Net> twins(accelerator);
  const auto loader = accelerator.prepare(RowSet(rows), {.batch_size = kEach});
  auto batch = loader.begin();
  for (int step = 0; step < 4; ++step) {
    twins.plain->loss(rows.split(global).at(step % 2).to(device())).backward();
    twins.step_plain();
    const Scope window = accelerator.accumulate();
    if (step > 0 && ++batch == loader.end()) batch = loader.begin();
    accelerator.backward(twins.model->loss(batch->data));
    twins.step();
  }
  twins.expect_equal();
}

TEST_F(LastBatch, ShortOnesThatEachRankHasAreWeighedByTheirRows) {
  const auto rows_of = [](int r) { return random_rows(kEach + 1 + r, 1 + r); };
  for (const bool shard : {true, false}) {
    std::vector<Tensor> first;
    std::vector<Tensor> last;
    for (int r = 0; r < ranks; ++r) {
      first.push_back(rows_of(r).slice(0, 0, kEach));
      last.push_back(shard && r < ranks - 1 ? random_rows(kEach, 9 + r)
                                            : rows_of(r).slice(0, kEach));
    }
    Twins<Net> twins(accelerator);
    for (const auto& batch : {first, last}) {
      twins.plain->loss(torch::cat(batch).to(device())).backward();
      twins.step_plain();
    }
    const Tensor own = shard ? torch::cat({torch::cat(first), torch::cat(last)}) : rows_of(rank);
    for (auto& batch : accelerator.prepare(
             RowSet(own), {.batch_size = kEach, .even_batches = false, .shard = shard})) {
      accelerator.backward(twins.model->loss(batch.data));
      twins.step();
    }
    twins.expect_equal();
    accelerator.free_memory();
  }
}

TEST_F(LastBatch, KeepsItsShapeForEvaluationAndForGather) {
  Twins<Net> twins(accelerator);
  const auto count = static_cast<std::size_t>(global + 3);
  const auto loader = accelerator.prepare(Numbers(count), {.batch_size = kEach});
  for (const bool trains : {false, true}) {
    Ids real;
    for (auto& batch : loader) {
      const bool is_short = loader.batch_info().is_last && rank == 0 && (trains || ranks == 1);
      EXPECT_EQ(batch.data.size(0), is_short ? 3 : kEach);
      const Ids own = ids_of(accelerator.gather_for_metrics(batch.data));
      Ids all = ids_of(accelerator.gather(batch.data));
      EXPECT_EQ(std::ssize(all), ranks == 1 ? std::ssize(own) : global);
      all.resize(own.size());
      EXPECT_EQ(all, own);
      EXPECT_EQ(accelerator.gather(torch::ones({1})).size(0), ranks);
      std::ranges::copy(own, std::back_inserter(real));
      if (trains) accelerator.backward(twins.model->loss(input(rank, 0)));
    }
    EXPECT_EQ(real, ids_below(count));
  }
}

TEST_F(LastBatch, IsRefusedWhereNoWeightWouldDo) {
  if (ranks == 1) return;
  Twins<Net> twins(accelerator);
  const auto loader = accelerator.prepare(RowSet(random_rows((2 * global) + 1)), {.batch_size = 4});
  const auto other = accelerator.prepare(RowSet(random_rows(9 * global)), {.batch_size = 4});
  const auto looking_ahead = [&] {
    for (auto next = loader.begin(); next != loader.end();) {
      const Tensor batch = next->data;
      ++next;
      accelerator.backward(twins.model->loss(batch));
    }
  };
  EXPECT_THAT(looking_ahead, fails_with("last 1 examples", "the batch before", "drop_last"));
  const auto beside_another = [&](bool trains_on_it) {
    auto more = other.begin();
    for (auto& batch : loader) {
      {
        const at::AutoGradMode mode(trains_on_it);
        ++more;
      }
      accelerator.backward(twins.model->loss(batch.data));
    }
  };
  beside_another(false);
  EXPECT_THAT([&] { beside_another(true); }, fails_with("another loader's batch", "drop_last"));
}

class StockLoader : public LastBatch {
 protected:
  template <typename Sampler>
  static auto stock(const Tensor& rows, const Sampler& sampler, std::size_t workers = 0) {
    return torch::data::make_data_loader(
        RowSet(rows).map(torch::data::transforms::Stack<torch::data::TensorExample>()), sampler,
        torch::data::DataLoaderOptions(kEach).workers(workers));
  }

  /// With noise on the input and in the model, which hides that the rows are the same.
  void train_on(const auto& loader, int epochs = 2) {
    Twins<Net> twins(accelerator);
    for (int epoch = 0; epoch < epochs; ++epoch) {
      for (auto& batch : *loader) {
        Tensor x = batch.data.to(device());
        x = torch::dropout(twins.model->apply_block(0, x + torch::randn_like(x)), 0.1, true);
        accelerator.backward(twins.model->loss(x + torch::randn(x.sizes(), device())));
        twins.step();
      }
    }
  }

  const std::size_t rank_count = static_cast<std::size_t>(ranks);
  const std::size_t own = static_cast<std::size_t>(rank);
  const Tensor rows = random_rows(48);
};

TEST_F(StockLoader, ThatGivesAllRanksTheSameRowsIsRefused) {
  if (ranks == 1) return;
  const auto refusal = fails_with("same rows", "make_data_loader", "Accelerator::prepare");
  EXPECT_THAT([&] { train_on(stock(rows, samplers::RandomSampler(48))); }, refusal);
  EXPECT_THAT([&] { train_on(stock(rows, samplers::SequentialSampler(48), 2)); }, refusal);
  EXPECT_THAT([&] { train_on(stock(rows, samplers::RandomSampler(12), 2)); }, refusal);
  EXPECT_THAT([&] { train_on(stock(rows, samplers::DistributedRandomSampler(48))); }, refusal);
}

TEST_F(StockLoader, ThatGivesEachRankItsOwnRowsTrains) {
  EXPECT_NO_THROW(train_on(stock(rows, samplers::DistributedRandomSampler(48, rank_count, own))));
  EXPECT_NO_THROW(train_on(stock(random_rows(48, own), samplers::RandomSampler(48))));
  EXPECT_NO_THROW(train_on(stock(random_rows(48, own), samplers::SequentialSampler(48), 2)));
}

TEST_F(StockLoader, WhoseBatchesTheProgramSplitsKeepsOneOrderOnAllRanks) {
  Twins<Net> twins(accelerator);
  const auto loader = torch::data::make_data_loader(
      RowSet(rows).map(torch::data::transforms::Stack<torch::data::TensorExample>()), 12);
  torch::manual_seed(4);
  for (int epoch = 0; epoch < 3; ++epoch) {
    for (auto& batch : *loader) {
      twins.plain->loss(batch.data.to(device())).backward();
      twins.step_plain();
    }
  }
  torch::manual_seed(4);
  for (int epoch = 0; epoch < 3; ++epoch) {
    for (auto& batch : *loader) {
      accelerator.backward(twins.model->loss(batch.data.chunk(ranks).at(own).to(device())));
      twins.step();
    }
  }
  twins.expect_equal();
}

TEST_F(StockLoader, MayEvaluateBesideTrainingOnTheSameTensors) {
  for (const std::size_t workers : {0, 2}) {
    Twins<Net> twins(accelerator);
    const auto validation = stock(rows, samplers::SequentialSampler(12), workers);
    for (int step = 0; step < 8; ++step) {
      {
        const at::AutoGradMode mode(step >= 4);
        for (auto& batch : *validation) twins.model->loss(batch.data.to(device()));
      }
      twins.plain->loss(input(0, step)).backward();
      twins.step_plain();
      accelerator.backward(twins.model->loss(input(0, step)));
      twins.step();
    }
    twins.expect_equal();
    accelerator.free_memory();
  }
}

}  // namespace
}  // namespace muster::test
