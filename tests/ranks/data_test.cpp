// How a loader shares data among the ranks. tests/peers compares the indices with Accelerate's.

#include <fmt/format.h>

#include "runtime/data/loop_position.h"
#include "tests/ranks/harness.h"
#include "tests/support/datasets.h"

namespace muster::test {
namespace {

using NumberLoader = DataLoader<torch::data::Example<>>;

class CollectivesOfData : public RankTest {
 protected:
  /// One epoch of all ranks, in the order of the global batches.
  Ids epoch(const NumberLoader& loader) {
    Ids ids;
    std::vector<bool> is_last;
    for (auto& batch : loader) {
      EXPECT_EQ(batch.data.device(), device());
      const auto all = accelerator.gather_for_metrics(batch);
      EXPECT_TRUE(same(all.target, -all.data));
      std::ranges::copy(ids_of(all.data), std::back_inserter(ids));
      is_last.push_back(detail::present_loop(process_group).value().is_last);
    }
    std::vector<bool> only_at_the_end(is_last.size());
    if (!is_last.empty()) only_at_the_end.back() = true;
    EXPECT_EQ(is_last, only_at_the_end);
    return ids;
  }

  /// Calls `check` with the numbers below `count`, by index and streamed, read by all and by rank
  /// 0.
  void in_each_mode(std::size_t count, LoaderOptions options,
                    const std::function<void(const NumberLoader&)>& check) {
    for (const bool dispatch : {false, true}) {
      SCOPED_TRACE(testing::Message() << count << " examples, dispatch " << dispatch);
      options.dispatch_batches = dispatch;
      // With dispatch, the data of other ranks must not matter.
      const std::size_t own = dispatch && rank != 0 ? 0 : count;
      check(accelerator.prepare(Numbers(own), options));
      check(accelerator.prepare(NumberStream{own}, options));
    }
  }

  const std::size_t rank_count = static_cast<std::size_t>(ranks);
};

TEST_F(CollectivesOfData, MetricsSeeEachExampleOnce) {
  for (const std::size_t count : {0, 2, 22, 24, 25}) {
    in_each_mode(count, {.batch_size = 8},
                 [&](const auto& loader) { EXPECT_EQ(epoch(loader), ids_below(count)); });
  }
  in_each_mode(25, {.batch_size = 12, .split_batches = true, .num_workers = 2},
               [&](const auto& loader) { EXPECT_EQ(epoch(loader), ids_below(25)); });
}

TEST_F(CollectivesOfData, AGlobalBatchIsTheSameAtAnyRankCount) {
  for (const std::size_t total : {2, 7}) {
    in_each_mode(15, {.global_batch_size = total}, [&](const auto& loader) {
      std::size_t first = 0;
      for (auto& batch : loader) {
        const std::size_t end = std::min<std::size_t>(first + total, 15);
        EXPECT_EQ(ids_of(accelerator.gather_for_metrics(batch).data), ids_below(end, first));
        first = end;
      }
      EXPECT_EQ(first, 15U);
    });
  }
  EXPECT_THAT(
      [&] { (void)accelerator.prepare(Numbers(9), {.batch_size = 2, .global_batch_size = 4}); },
      fails_with("global_batch_size", "does not go with batch_size"));
}

TEST_F(CollectivesOfData, WithDropLastNothingMoreIsTrimmed) {
  for (const std::size_t count : {2, 35}) {
    in_each_mode(count, {.batch_size = 8, .drop_last = true}, [&](const auto& loader) {
      EXPECT_EQ(epoch(loader), ids_below(count - (count % (8 * rank_count))));
    });
  }
}

TEST_F(CollectivesOfData, MetricsSeeEachExampleOnceAfterSkippingAndWhenJoined) {
  const std::size_t count = (8 * rank_count) + 1;
  in_each_mode(count, {.batch_size = 4}, [&](const auto& loader) {
    EXPECT_EQ(epoch(accelerator.skip_first_batches(loader, 1)), ids_below(count, 4 * rank_count));
    EXPECT_EQ(epoch(accelerator.skip_first_batches(loader, 9)), Ids());
    EXPECT_EQ(epoch(accelerator.join_uneven_inputs(loader)), ids_below(count));
  });
}

TEST_F(CollectivesOfData, MetricsMayBeGatheredAfterTheLoop) {
  for (const bool even : {true, false}) {
    in_each_mode(9, {.batch_size = 2, .even_batches = even}, [&](const auto& loader) {
      Ids own;
      for (auto& batch : loader) std::ranges::copy(ids_of(batch.data), std::back_inserter(own));
      EXPECT_THAT(accelerator.gather_for_metrics(own, loader),
                  testing::UnorderedElementsAreArray(ids_below(9)));
    });
  }
}

TEST_F(CollectivesOfData, MetricsThatAreNotOneRowPerExampleAreRefusedOnAllRanks) {
  EXPECT_THAT([&] { accelerator.gather_for_metrics(torch::ones({2})); },
              fails_with("outside of a loop"));
  const auto batch = accelerator.prepare(Numbers(24), {.batch_size = 2}).begin();
  EXPECT_THAT([&] { accelerator.gather_for_metrics(batch->data.sum()); },
              fails_with("has 2 examples", "no dimension"));
  EXPECT_THAT([&] { accelerator.gather_for_metrics(torch::ones({rank == ranks - 1 ? 3 : 2})); },
              fails_with(fmt::format("on rank {}", ranks - 1), "has 3 rows"));
}

TEST_F(CollectivesOfData, MetricsOfARankThatHasRunAheadIntoTheNextEpochAreRefused) {
  if (ranks == 1) return;
  const auto loader = accelerator.prepare(Numbers(rank_count + 1), {.even_batches = false});
  auto batch = loader.begin();
  if (++batch == loader.end()) batch = loader.begin();
  EXPECT_THAT([&] { accelerator.gather_for_metrics(batch->data); },
              fails_with("epoch 0", "epoch 1", "join_uneven_inputs"));
}

TEST_F(CollectivesOfData, RanksWithDifferentSeedsShuffleAlikeAndAnewEachEpoch) {
  const auto make_loader = [&] {
    set_seed(0, {.device_specific = true});
    return accelerator.prepare(Numbers(24), {.batch_size = 2, .shuffle = true});
  };
  const auto loader = make_loader();
  const std::array orders = {epoch(loader), epoch(loader)};
  EXPECT_NE(orders[0], orders[1]);
  const auto again = make_loader();
  for (const Ids& order : orders) {
    EXPECT_THAT(order, testing::UnorderedElementsAreArray(ids_below(24)));
    EXPECT_EQ(epoch(again), order);
  }
  auto late = make_loader();
  late.set_epoch(1);
  EXPECT_EQ(epoch(accelerator.skip_first_batches(late, 1)),
            Ids(orders[1].begin() + (2L * ranks), orders[1].end()));
  EXPECT_EQ(epoch(late), epoch(loader));
}

TEST_F(CollectivesOfData, SizeIsTheNumberOfBatches) {
  for (const bool even : {true, false}) {
    const auto loader = accelerator.prepare(Numbers(13), {.batch_size = 3, .even_batches = even});
    for (const auto& view : {loader, accelerator.skip_first_batches(loader, 1),
                             accelerator.join_uneven_inputs(loader)}) {
      EXPECT_EQ(std::ranges::distance(view.begin(), view.end()), std::ssize(view));
    }
  }
}

TEST_F(CollectivesOfData, AJoinedLoopFillsInForRanksThatHaveRunDry) {
  // In batches of 2: 3 on rank 0, 5 on rank 1, none on rank 2.
  constexpr std::array<std::size_t, 4> kCounts = {5, 10, 0, 1};
  const auto examples = [&](std::size_t of_rank, std::size_t step) {
    return std::min<std::size_t>(2, kCounts.at(of_rank) - std::min(kCounts.at(of_rank), 2 * step));
  };
  const auto own = static_cast<std::size_t>(rank);
  const LoaderOptions options{.batch_size = 2, .shard = false};
  for (const auto& loader :
       {accelerator.prepare(Numbers(kCounts.at(own), 100 * own), options),
        accelerator.prepare(NumberStream{kCounts.at(own), 100 * own}, options)}) {
    std::size_t step = 0;
    Ids previous = {0, 1};
    for (auto& batch : accelerator.join_uneven_inputs(loader)) {
      Ids all;
      for (std::size_t r = 0; r < rank_count; ++r) {
        const std::size_t first = (100 * r) + (2 * step);
        std::ranges::copy(ids_below(first + examples(r, step), first), std::back_inserter(all));
      }
      EXPECT_EQ(ids_of(accelerator.gather_for_metrics(batch.data)), all);
      const detail::LoopPosition position = detail::present_loop(process_group).value();
      EXPECT_EQ(position.share.value().own_examples, examples(own, step));
      EXPECT_EQ(position.share.value().all_examples, all.size());
      EXPECT_EQ(position.is_last, step == (ranks == 1 ? 2U : 4U));
      EXPECT_EQ(loader.batch_info().is_filler(), examples(own, step) == 0);
      EXPECT_EQ(std::exchange(previous, ids_of(batch.data)) == ids_of(batch.data),
                loader.batch_info().is_filler() || (rank == 0 && step == 0));
      batch.data.fill_(-1);
      ++step;
    }
    EXPECT_EQ(step, ranks == 1 ? 3U : 5U);
  }
}

TEST_F(CollectivesOfData, AnErrorInDispatchedDataReachesAllRanks) {
  struct Broken {
    static std::optional<Tensor> next() { throw Error("the disk is gone"); }
  };
  const auto loader = accelerator.prepare(Broken());
  EXPECT_THAT([&] { loader.begin(); }, fails_with("the disk is gone"));
}

TEST_F(CollectivesOfData, BadOptionsAndUnequalDatasetsAreRefused) {
  const auto preparing = [&](const auto& dataset, LoaderOptions options) {
    return [=, this] { std::ignore = accelerator.prepare(dataset, options); };
  };
  EXPECT_THAT(preparing(Numbers(4), {.batch_size = rank == 0 ? 0U : 1U}),
              fails_with("batch_size is 0"));
  EXPECT_THAT(preparing(Numbers(4), {.prefetch_factor = 0}), fails_with("prefetch_factor is 0"));
  EXPECT_THAT(preparing(NumberStream{4}, {.shuffle = true}), fails_with("cannot be shuffled"));
  EXPECT_THAT(preparing(Numbers(4), {.dispatch_batches = true, .shard = false}),
              fails_with("dispatch_batches", "shard = false"));
  if (ranks == 1) return;
  EXPECT_THAT(preparing(Numbers(4), {.batch_size = 5, .split_batches = true}),
              fails_with("batch_size of 5"));
  EXPECT_THAT(preparing(Numbers(rank == 1 ? 5 : 4), {}),
              fails_with("4 examples", "rank 1 has 5 examples"));
  const auto opaque = [](const auto& /*examples*/) { return std::make_unique<int>(); };
  EXPECT_THAT([&] { std::ignore = accelerator.prepare(NumberStream{4}, {}, opaque); },
              fails_with("cannot be sent", "dispatch_batches = false"));
}

using UnevenInputs = RankTest;

TEST_F(UnevenInputs, TrainLikeOneProcessOnTheRealExamples) {
  const auto rows_of = [](int of_rank) {
    constexpr std::array kCounts = {5, 10, 0, 1};
    return torch::cat({input(of_rank, 0), input(of_rank, 1)})
        .slice(0, 0, kCounts.at(static_cast<std::size_t>(of_rank)));
  };
  const auto plain = reference<Net>();
  const auto plain_optimizer = decaying_sgd()(plain->parameters());
  for (std::int64_t first = 0; first < (ranks == 1 ? 5 : 10); first += 2) {
    std::vector<Tensor> rows;
    rows.reserve(static_cast<std::size_t>(ranks));
    for (int r = 0; r < ranks; ++r) rows.push_back(rows_of(r).slice(0, first, first + 2));
    plain->loss(torch::cat(rows)).backward();
    plain_optimizer->step();
    plain_optimizer->zero_grad();
  }

  const auto model = seeded<Net>();
  const auto raw = decaying_sgd()(model->parameters());
  Optimizer optimizer = accelerator.prepare(model, *raw);
  const auto loader = accelerator.prepare(torch::data::datasets::TensorDataset(rows_of(rank).cpu()),
                                          {.batch_size = 2, .shard = false});
  for (auto& batch : accelerator.join_uneven_inputs(loader)) {
    accelerator.backward(model->loss(batch.data));
    optimizer.step();
    optimizer.zero_grad();
  }
  expect_close(state_of(*model), state_of(*plain), kTolerance);
}

}  // namespace
}  // namespace muster::test
