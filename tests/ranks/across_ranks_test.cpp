#include <fmt/format.h>

#include "tests/ranks/harness.h"
#include "tests/support/datasets.h"

namespace muster::test {
namespace {

using CollectivesOfValues = RankTest;
using Texts = std::vector<std::string>;

struct Report {
  std::string text;
  std::map<std::string, std::optional<double>> figures;
  std::vector<bool> flags;
  std::tuple<Tensor, Tensor, Tensor> tensors;

  friend auto tie_members(Report& r) { return std::tie(r.text, r.figures, r.flags, r.tensors); }
};

/// Each part has another size on each rank.
Report report_of(int rank) {
  const auto size = static_cast<std::size_t>(rank);
  return {std::string(size * 3, '\0'),
          {{"none", {}}, {std::to_string(rank), rank / 3.0}},
          std::vector(size + 1, rank % 2 == 0),
          {torch::arange(2 * rank).view({2, rank}).t().to(device()), Tensor(),
           torch::tensor(rank, torch::kBFloat16)}};
}

void expect_report_of(int rank, const Report& actual) {
  const Report expected = report_of(rank);
  EXPECT_EQ(std::tie(actual.text, actual.figures, actual.flags),
            std::tie(expected.text, expected.figures, expected.flags));
  const auto& [on_device, undefined, on_cpu] = actual.tensors;
  EXPECT_TRUE(same(on_device, std::get<0>(expected.tensors)));
  EXPECT_EQ(on_device.device(), device());
  EXPECT_FALSE(undefined.defined());
  EXPECT_TRUE(same(on_cpu, std::get<2>(expected.tensors)));
  EXPECT_TRUE(on_cpu.is_cpu());
}

TEST_F(CollectivesOfValues, ObjectsOfAnySizeAreGatheredAndBroadcast) {
  const std::vector<Report> all = accelerator.gather_object(report_of(rank));
  ASSERT_EQ(std::ssize(all), ranks);
  for (int r = 0; r < ranks; ++r) expect_report_of(r, all[static_cast<std::size_t>(r)]);
  expect_report_of(ranks - 1, accelerator.broadcast(report_of(rank), ranks - 1));
  EXPECT_EQ(accelerator.broadcast(rank + 7), 7);
  EXPECT_THAT([&] { std::ignore = accelerator.broadcast(1, ranks); }, fails_with("the ranks are"));
}

TEST_F(CollectivesOfValues, NestedTensorsAreGatheredAndReducedByKey) {
  // Filled in another order on each rank.
  std::unordered_map<std::string, std::vector<Tensor>> own;
  for (const int key : {rank % 2, 1 - (rank % 2)}) {
    own[std::to_string(key)] = {torch::tensor({(10 * key) + rank}, device())};
  }
  const auto all = accelerator.gather(own);
  const auto most = accelerator.reduce(own, Reduction::kMax);
  for (const int key : {0, 1}) {
    EXPECT_TRUE(same(all.at(std::to_string(key)).at(0), torch::arange(ranks) + (10 * key)));
    EXPECT_TRUE(same(most.at(std::to_string(key)).at(0), torch::tensor({(10 * key) + ranks - 1})));
  }
}

TEST_F(CollectivesOfValues, TextsAreMetricsToo) {
  const auto batch = accelerator.prepare(Numbers(3), {.batch_size = 4}).begin();
  Texts own;
  for (const std::int64_t id : ids_of(batch->data)) own.push_back(std::to_string(id));
  const auto [texts, ids] = accelerator.gather_for_metrics(std::pair(own, batch->data));
  EXPECT_EQ(texts, (Texts{"0", "1", "2"}));
  EXPECT_EQ(ids_of(ids), ids_below(3));
}

TEST_F(CollectivesOfValues, PaddingReachesTheLargestSize) {
  const Tensor own = torch::ones({2, rank + 1}, device());
  const Tensor gap = torch::full({2, ranks - rank - 1}, -1.0);
  EXPECT_TRUE(same(accelerator.pad_across_processes(own, {.dim = 1, .pad_index = -1}),
                   torch::cat({own.cpu(), gap}, 1)));
  const auto [padded, flat] = accelerator.pad_across_processes(
      std::pair(own, own[0]), {.dim = 1, .pad_index = -1, .pad_first = true});
  EXPECT_TRUE(same(padded, torch::cat({gap, own.cpu()}, 1)));
  EXPECT_TRUE(same(flat, own[0]));
  EXPECT_THAT([&] { std::ignore = accelerator.pad_across_processes(own, {.dim = 2}); },
              fails_with("dimension 2"));
}

TEST_F(CollectivesOfValues, SplittingGivesEachRankItsRun) {
  const std::vector<std::vector<Ids>> plain = {
      {{0, 1, 2, 3, 4}}, {{0, 1, 2}, {3, 4}}, {{0, 1}, {2, 3}, {4}}, {{0, 1}, {2}, {3}, {4}}};
  Ids expected = plain.at(static_cast<std::size_t>(ranks - 1)).at(static_cast<std::size_t>(rank));
  EXPECT_EQ(accelerator.split_between_processes(ids_below(5)), expected);
  expected.resize(plain.at(static_cast<std::size_t>(ranks - 1)).front().size(), 4);
  const auto [list, tensor] = accelerator.split_between_processes(
      std::pair(ids_below(5), torch::arange(5, device())), /*apply_padding=*/true);
  EXPECT_EQ(list, expected);
  EXPECT_EQ(ids_of(tensor), expected);
  EXPECT_EQ(accelerator.split_between_processes(Texts{"a"}).size(), rank == 0 ? 1U : 0U);
  EXPECT_EQ(accelerator.split_between_processes(Texts(), true), Texts());
  EXPECT_THAT([&] { std::ignore = accelerator.split_between_processes(std::pair(Ids(2), Ids(3))); },
              fails_with("[0] has 2", "[1] has 3"));
}

TEST_F(CollectivesOfValues, TheMainProcessGoesFirstAndItsErrorReachesAll) {
  const std::filesystem::path file = folder() / "cache";
  const std::string text = accelerator.local_main_process_first([&] {
    if (rank == 0) {
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
      write_file(file, "made");
    }
    return read_file(file);
  });
  EXPECT_EQ(text, "made");
  const auto failing = [&] {
    accelerator.main_process_first([&] {
      EXPECT_EQ(rank, 0);
      throw std::runtime_error("no download");
    });
  };
  EXPECT_THAT(failing, testing::ThrowsMessage<std::runtime_error>(mentions("no download")));
}

TEST_F(CollectivesOfValues, ATriggerIsSeenOnceByAll) {
  EXPECT_FALSE(accelerator.check_trigger());
  if (accelerator.is_last_process()) accelerator.set_trigger();
  EXPECT_TRUE(accelerator.check_trigger());
  EXPECT_FALSE(accelerator.check_trigger());
}

TEST_F(CollectivesOfValues, ASeedIsSharedOrDiffersByRank) {
  for (const bool device_specific : {false, true}) {
    set_seed(5, {.device_specific = device_specific});
    const auto generator = at::detail::createCPUGenerator(device_specific ? 5 + rank : 5);
    EXPECT_TRUE(same(torch::rand({3}), torch::rand({3}, generator)));
  }
}

TEST_F(CollectivesOfValues, AllRanksSettleOnTheBatchSizeThatTheTightestCanHold) {
  std::vector<std::size_t> tried;
  const c10::Device gpu_or_cpu = accelerator.device().is_cuda() ? accelerator.device() : at::kCPU;
  const auto tight = [&](std::size_t size) {
    tried.push_back(size);
    if (rank == ranks - 1 && size > 9) torch::empty({std::int64_t{1} << 50}, gpu_or_cpu);
  };
  EXPECT_EQ(accelerator.find_executable_batch_size(tight, 15), 9U);
  EXPECT_THAT(tried, testing::ElementsAre(15, 13, 11, 9));
  const auto searching = [&](auto error) {
    return [this, error] { accelerator.find_executable_batch_size([&](auto) { throw error; }, 2); };
  };
  EXPECT_THAT(searching(std::bad_alloc()), fails_with("even a batch size of 1"));
  EXPECT_THAT(searching(Error("a bug")), testing::ThrowsMessage<Error>(testing::StrEq("a bug")));
}

TEST_F(CollectivesOfValues, OnlyRank0Tracks) {
  struct Diary : Tracker {
    void start(const std::string& project, const LogValues& config) override {
      calls.push_back(project + " " + config.begin()->first);
    }
    void log(const LogValues& values, std::int64_t step) override {
      calls.push_back(fmt::format("{} {}", step, std::get<double>(values.at("loss").get())));
    }
    void finish() override { calls.emplace_back("finish"); }
    Texts calls;
  };
  const auto diary = std::make_shared<Diary>();
  EXPECT_THAT([&] { accelerator.init_trackers("run", {.log_with = {"wandb"}}); },
              fails_with("'wandb'", "tensorboard"));
  accelerator.init_trackers("run", {.config = {{"lr", 0.1}}, .custom = {diary}});
  accelerator.log({{"loss", torch::full({}, 0.5, device())}}, 3);
  accelerator.end_training();
  EXPECT_EQ(diary->calls, (rank == 0 ? Texts{"run lr", "3 0.5", "finish"} : Texts()));
  EXPECT_THAT([&] { accelerator.log({}, 4); }, fails_with("init_trackers()"));
}

}  // namespace
}  // namespace muster::test
