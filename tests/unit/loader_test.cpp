// What a loader does within one process: kinds of datasets and batches, workers, and its place.

#include <ATen/autocast_mode.h>
#include <muster/partial_state.h>

#include "runtime/data/loop_position.h"
#include "runtime/ranks/job.h"
#include "tests/support/datasets.h"
#include "tests/support/matchers.h"
#include "tests/support/subprocess.h"
#include "tests/support/tensors.h"

namespace muster::test {
namespace {

namespace data = torch::data;
using Batches = std::vector<Ids>;

Batches batches_of(const DataLoader<data::Example<>>& loader) {
  Batches batches;
  for (auto& batch : loader) batches.push_back(ids_of(batch.data));
  return batches;
}

/// Calls a function for each example that is read.
struct Watched {
  std::size_t size() const { return count; }
  data::Example<> get(std::size_t index) const {
    on_read(index);
    return example_number(index);
  }

  std::size_t count;
  std::function<void(std::size_t)> on_read;
};

struct Endless : data::datasets::StreamDataset<Endless> {
  std::vector<data::Example<>> get_batch(std::size_t count) override {
    std::vector<data::Example<>> examples;
    while (examples.size() < count) examples.push_back(example_number(given++));
    return examples;
  }
  std::optional<std::size_t> size() const override { return 3; }
  std::size_t given = 0;
};

struct Chunks : data::datasets::ChunkDataReader<data::Example<>> {
  using BatchType = ChunkType;
  ChunkType read_chunk(std::size_t chunk) override {
    return Numbers(3, 3 * chunk).get_batch({0, 1, 2});
  }
  std::size_t chunk_count() override { return 2; }
  void reset() override {}
};

struct Sentence {
  std::map<std::string, torch::Tensor> inputs;
  std::pair<std::optional<torch::Tensor>, std::vector<torch::Tensor>> more;
};
auto tie_members(Sentence& sentence) { return std::tie(sentence.inputs, sentence.more); }

struct Sentences {
  static std::size_t size() { return 2; }
  Sentence get(std::size_t index) const {
    const auto id = static_cast<std::int64_t>(index);
    Sentence sentence{{{"ids", torch::full({is_ragged ? id + 1 : 2}, id)}},
                      {std::nullopt, {torch::tensor(id), torch::tensor(-id)}}};
    if (index == with_extra) sentence.inputs["extra"] = torch::ones({1});
    return sentence;
  }

  bool is_ragged = false;
  std::optional<std::size_t> with_extra;
};

class Loading : public testing::Test {
 protected:
  PartialState state;
};

TEST_F(Loading, LibTorchsDatasetsWorkAsTheyAre) {
  const data::transforms::Stack<> stack;
  EXPECT_EQ(batches_of(state.prepare(Numbers(3).map(stack), {.batch_size = 2})),
            (Batches{{0, 1}, {2}}));

  const auto endless = state.prepare(Endless().map(stack), {.batch_size = 2});
  EXPECT_EQ(endless.size(), 2U);
  EXPECT_EQ(batches_of(endless), (Batches{{0, 1}, {2}}));
  EXPECT_EQ(batches_of(endless), (Batches{{3, 4}, {5}}));

  using InOrder = data::samplers::SequentialSampler;
  auto chunks =
      data::datasets::make_shared_dataset<data::datasets::ChunkDataset<Chunks, InOrder, InOrder>>(
          Chunks(), InOrder(0), InOrder(0), data::datasets::ChunkDatasetOptions(1, 4));
  for (const auto& loader :
       {state.prepare(chunks, {.batch_size = 4}),
        state.prepare(chunks.map(stack), {.batch_size = 4, .num_workers = 2})}) {
    for (int epoch = 0; epoch < 2; ++epoch) {
      EXPECT_EQ(batches_of(loader), (Batches{{0, 1, 2, 3}, {4, 5}}));
    }
    EXPECT_THAT([&] { loader.size(); }, fails_with("no size"));
  }
}

TEST_F(Loading, AStreamThatCannotStartAgainSaysSo) {
  struct Once {
    auto next() { return numbers.next(); }
    NumberStream numbers;
  };
  const auto loader = state.prepare(Once{{2}});
  EXPECT_EQ(batches_of(loader), (Batches{{0}, {1}}));
  EXPECT_THAT([&] { loader.begin(); }, fails_with("used up", "reset()"));
}

TEST_F(Loading, ADatasetIsToldTheEpoch) {
  struct Shifting : NumberStream {
    void set_epoch(std::uint64_t epoch) { first = 10 * epoch; }
  };
  auto loader = state.prepare(Shifting{{1}});
  loader.set_epoch(4);
  EXPECT_EQ(batches_of(loader), Batches{{40}});
  EXPECT_EQ(batches_of(loader), Batches{{50}});

  struct Moving : data::Dataset<Moving> {
    data::Example<> get(std::size_t index) override { return example_number(first + index); }
    std::optional<std::size_t> size() const override { return 1; }
    void set_epoch(std::uint64_t epoch) { first = 10 * epoch; }
    std::size_t first = 0;
  };
  const data::transforms::Stack<> stack;
  for (auto wrapped : {state.prepare(Moving().map(stack)),
                       state.prepare(data::datasets::make_shared_dataset<Moving>().map(stack))}) {
    wrapped.set_epoch(4);
    EXPECT_EQ(batches_of(wrapped), Batches{{40}});
  }
}

TEST_F(Loading, ADatasetMayUseItsMemoryAgain) {
  struct Reusing {
    std::optional<data::Example<>> next() {
      if (++buffer->front() > 4) return std::nullopt;
      const torch::Tensor row = torch::from_blob(buffer->data(), {}, torch::kLong);
      return data::Example<>(row, -row);
    }
    std::shared_ptr<Ids> buffer = std::make_shared<Ids>(1);
  };
  EXPECT_EQ(batches_of(state.prepare(Reusing(), {.batch_size = 2})), (Batches{{1, 2}, {3, 4}}));

  std::atomic<int> reads = 0;
  const auto into_one_buffer = [&, buffer = torch::zeros({1}, torch::kLong)](auto examples) {
    buffer.copy_(examples.front().data);
    ++reads;
    return buffer;
  };
  const auto first = state.prepare(Numbers(2), {.num_workers = 1}, into_one_buffer).begin();
  EXPECT_TRUE(eventually([&] { return reads == 2; }));
  EXPECT_EQ(ids_of(*first), Ids{0});
}

/// Draws through operators that take a generator, and through some that take none.
torch::Tensor augmented() {
  return torch::rand({4}) + torch::dropout(torch::ones({4}), 0.5, true) + torch::randperm(4);
}

struct Augmented {
  static std::size_t size() { return 12; }
  static torch::Tensor get(std::size_t /*index*/) { return augmented(); }
};

struct AugmentedStream {
  std::optional<torch::Tensor> next() {
    return given++ < 12 ? std::optional(augmented()) : std::nullopt;
  }
  void reset() { given = 0; }
  int given = 0;
};

torch::Tensor epoch_of(const DataLoader<torch::Tensor>& loader) {
  std::vector<torch::Tensor> batches;
  for (auto& batch : loader) batches.push_back(batch);
  return torch::cat(batches);
}

TEST_F(Loading, WhatADatasetDrawsDependsOnItsPlaceAlone) {
  const auto check = [&](const auto& dataset) {
    const auto make = [&](std::size_t workers, std::uint64_t seed = 1) {
      torch::manual_seed(seed);
      return state.prepare(dataset, {.batch_size = 2, .num_workers = workers});
    };
    const auto loader = make(0);
    const torch::Tensor first = epoch_of(loader);
    const torch::Tensor second = epoch_of(loader);
    EXPECT_EQ(std::get<0>(torch::unique_dim(torch::cat({first, second}), 0)).size(0), 24);
    EXPECT_FALSE(same(epoch_of(state.prepare(dataset, {.batch_size = 2})), first));
    EXPECT_FALSE(same(epoch_of(make(0, 2)), first));
    for (const std::size_t workers : {0, 1, 3}) {
      auto again = make(workers);
      EXPECT_TRUE(same(epoch_of(again), first));
      again.set_state({.seed = 1, .epoch = 1, .examples = 6});
      EXPECT_TRUE(same(epoch_of(again), second.slice(0, 6)));
    }
  };
  check(Augmented());
  check(AugmentedStream());
}

TEST_F(Loading, ADatasetsDrawsAndSeedsLeaveTheLoopsGeneratorAlone) {
  const Watched dataset{
      20, [](std::size_t index) {
        augmented();
        torch::manual_seed(index);
        EXPECT_TRUE(
            same(torch::rand({2}), torch::rand({2}, at::detail::createCPUGenerator(index))));
      }};
  for (const std::size_t workers : {0, 2}) {
    torch::manual_seed(99);
    const auto plain = at::detail::createCPUGenerator(99);
    for ([[maybe_unused]] auto& batch : state.prepare(dataset, {.num_workers = workers})) {
      EXPECT_TRUE(same(torch::rand({3}), torch::rand({3}, plain)));
    }
  }
}

TEST_F(Loading, NestedExamplesAreStackedOrLeftToACollateFunction) {
  const Sentence batch = *state.prepare(Sentences(), {.batch_size = 2}).begin();
  EXPECT_TRUE(same(batch.inputs.at("ids"), torch::tensor({{0, 0}, {1, 1}})));
  EXPECT_FALSE(batch.more.first);
  EXPECT_TRUE(same(torch::stack(batch.more.second), torch::tensor({{0, 1}, {0, -1}})));

  const Sentences ragged{.is_ragged = true};
  EXPECT_THAT([&] { state.prepare(ragged, {.batch_size = 2}).begin(); },
              fails_with("[0][ids] is [1] in one and [2] in another", "collate"));
  EXPECT_THAT([&] { state.prepare(Sentences{.with_extra = 1}, {.batch_size = 2}).begin(); },
              fails_with("[0][extra]"));
  const auto join = [](const std::vector<Sentence>& examples) {
    return std::pair(torch::cat({examples[0].inputs.at("ids"), examples[1].inputs.at("ids")}),
                     std::make_unique<int>(7));
  };
  const auto joined = state.prepare(ragged, {.batch_size = 2}, join).begin();
  EXPECT_EQ(ids_of(joined->first), (Ids{0, 1, 1}));
  EXPECT_EQ(*joined->second, 7);
}

TEST_F(Loading, WorkersRunSideBySideAndKeepTheOrder) {
  std::atomic<bool> third_was_read = false;
  const Watched first_is_slowest{4, [&](std::size_t index) {
                                   if (index == 2) third_was_read = true;
                                   if (index != 0) return;
                                   EXPECT_TRUE(eventually([&] { return third_was_read.load(); }));
                                 }};
  EXPECT_EQ(batches_of(state.prepare(first_is_slowest, {.num_workers = 2})),
            (Batches{{0}, {1}, {2}, {3}}));
}

TEST_F(Loading, PrefetchIsBoundedAndEndsWithTheLoop) {
  const auto threads = [] {
    return std::ranges::distance(std::filesystem::directory_iterator("/proc/self/task"));
  };
  std::atomic<int> reads = 0;
  const auto loader = state.prepare(Watched{1000, [&](std::size_t) { ++reads; }},
                                    {.num_workers = 2, .prefetch_factor = 3});
  const auto before = threads();
  {
    const auto batch = loader.begin();
    EXPECT_TRUE(eventually([&] { return reads >= 7; }));
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  }
  EXPECT_EQ(reads, 7);
  EXPECT_TRUE(eventually([&] { return threads() == before; }));
}

TEST_F(Loading, AWorkersExceptionComesInItsTurn) {
  const Watched broken{9, [](std::size_t index) {
                         if (index == 2) throw std::out_of_range("bad row");
                       }};
  auto batch = state.prepare(broken, {.num_workers = 3}).begin();
  EXPECT_EQ(ids_of((++batch)->data), Ids{1});
  EXPECT_THROW(++batch, std::out_of_range);
  EXPECT_FALSE(detail::present_loop(*detail::Job::of_this_process().world));
}

TEST_F(Loading, DataIsReadWithoutAutocast) {
  const Watched dataset{
      2, [](std::size_t) { EXPECT_FALSE(at::autocast::is_autocast_enabled(at::kCPU)); }};
  at::autocast::set_autocast_enabled(at::kCPU, true);
  for (const std::size_t workers : {0, 1}) {
    EXPECT_EQ(batches_of(state.prepare(dataset, {.num_workers = workers})).size(), 2U);
  }
  EXPECT_TRUE(at::autocast::is_autocast_enabled(at::kCPU));
  at::autocast::set_autocast_enabled(at::kCPU, false);
}

TEST_F(Loading, SkippedBatchesAreNotRead) {
  const Watched dataset{5, [](std::size_t index) { EXPECT_EQ(index, 4U); }};
  const auto loader = state.prepare(dataset, {.batch_size = 2});
  EXPECT_EQ(batches_of(state.skip_first_batches(loader, 2)), Batches{{4}});
  EXPECT_THAT([&] { state.skip_first_batches(loader, SIZE_MAX).begin(); },
              fails_with("more than any epoch has"));
}

TEST_F(Loading, LoopsNestAndANewOneReplacesTheOld) {
  const auto outer = state.prepare(NumberStream{2}, {.num_workers = 1});
  auto batch = outer.begin();
  {
    auto inner = state.prepare(Numbers(1)).begin();
    EXPECT_TRUE(detail::present_loop(*detail::Job::of_this_process().world).value().is_last);
    ++inner;
    EXPECT_FALSE(detail::present_loop(*detail::Job::of_this_process().world).value().is_last);
  }
  auto old = batch;
  batch = outer.begin();
  EXPECT_THAT([&] { ++old; }, fails_with("a newer one has started"));
  EXPECT_EQ(ids_of((++batch)->data), Ids{1});
  EXPECT_TRUE(outer.batch_info().is_last);
  ++batch;
  EXPECT_FALSE(detail::present_loop(*detail::Job::of_this_process().world));
  EXPECT_THAT([&] { outer.batch_info(); }, fails_with("in a loop"));
}

TEST_F(Loading, TheStateFollowsTheLoopAndNotTheWorkers) {
  auto loader = state.prepare(NumberStream{5}, {.batch_size = 2, .seed = 9, .num_workers = 2});
  std::vector<LoaderState> states;
  for ([[maybe_unused]] auto& batch : loader) {
    EXPECT_EQ(loader.epoch(), 0U);
    states.push_back(loader.state());
  }
  EXPECT_EQ(states, (std::vector<LoaderState>{{9, 0, 2}, {9, 0, 4}, {9, 0, 6}}));
  EXPECT_EQ(loader.epoch(), 1U);
  loader.set_state({.epoch = 3, .examples = 1});
  EXPECT_EQ(batches_of(loader), (Batches{{1, 2}, {3, 4}}));
  EXPECT_EQ(batches_of(loader).size(), 3U);
}

TEST(Seed, CanSwitchOnDeterministicAlgorithms) {
  set_seed(1);
  EXPECT_FALSE(at::globalContext().deterministicAlgorithms());
  set_seed(1, {.deterministic = true});
  EXPECT_TRUE(at::globalContext().deterministicAlgorithms());
  at::globalContext().setDeterministicAlgorithms(false, false);
}

TEST(Tracking, BadValuesAndPlacesAreRefused) {
  PartialState state;
  const TempDir folder;
  write_file(folder / "file", "");
  const auto starting = [&](const std::string& project) {
    return [&, project] {
      state.init_trackers(project, {.log_with = {"jsonl"}, .logging_dir = folder.path()});
    };
  };
  std::filesystem::create_symlink("gone", folder / "link");
  EXPECT_THAT(starting("file"), fails_with("metrics.jsonl", "file' is not a folder"));
  EXPECT_THAT(starting("link/a"), fails_with("link' is a link to 'gone', which does not exist"));
  EXPECT_THAT(
      [&] { state.init_trackers("run", {.log_with = {"jsonl"}, .logging_dir = "/proc/a"}); },
      fails_with("nothing can be made in '/proc'"));
  EXPECT_THAT(starting("../out"), fails_with("'../out'"));
  starting("run")();
  EXPECT_THAT(starting("run"), fails_with("running already"));
  EXPECT_THAT([&] { state.log({{"loss", torch::ones({2})}}, 0); }, fails_with("float32 [2]"));
}

}  // namespace
}  // namespace muster::test
