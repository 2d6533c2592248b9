#include <csignal>

#include "core/comm/device/gpus.h"
#include "tests/support/matchers.h"
#include "tests/support/subprocess.h"
#include "tests/support/tensors.h"

namespace muster::test {
namespace {

const Command kFsdpBySize = {"--use-fsdp", "--fsdp-min-num-params", "200"};

Command instead_on(const std::string& rank, const std::string& command) {
  return {"sh", "-c", "[ $RANK = " + rank + " ] && exec " + command + R"(; exec "$@")", "-"};
}

Command scenario(const std::string& name, const std::string& argument = "") {
  return {program("rank-tests.sh"), "scenario", name, argument};
}

/// The parameter is a back end for CPUs, `mock` or `gpu`.
class Faults : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (GetParam() == "gpu" && core::usable_gpus() == 0) GTEST_SKIP() << "there is no GPU";
  }

  /// Long enough for the ranks to start.
  static std::string timeout() { return GetParam() == "gpu" ? "20" : "5"; }

  static Command launch(int ranks) {
    if (GetParam() == "gpu") {
      return {"env",    "TEST_DEVICE=gpu", "MUSTER_CPU=false",   program("muster"),
              "launch", "--num-processes", std::to_string(ranks)};
    }
    if (GetParam() == "mock") return Command{"env", "TEST_DEVICE=mock"} + test::launch(ranks);
    return test::launch(ranks) + Command{"--backend", GetParam()};
  }
};

TEST_P(Faults, AnExceptionOnOneRankIsTheOneMessage) {
  for (const Command& strategy : {Command{}, kFsdpBySize}) {
    const Outcome job = run(launch(3) + strategy + scenario("throws"));
    EXPECT_EQ(job.status, 1);
    EXPECT_THAT(job.err, mentions("first failure: rank 1"));
    EXPECT_EQ(occurrences(job.err, "cannot be multiplied"), 1U);
    EXPECT_THAT(job.err, testing::Not(mentions("frame #")));
  }
}

TEST_P(Faults, AStalledStageIsNamedWithWhoWaitsForIt) {
  const Outcome job = run(launch(3) + Command{"--pp-size", "3", "--timeout", timeout()} +
                          scenario("stalls-a-stage"));
  EXPECT_EQ(job.status, 1);
  EXPECT_THAT(job.err, mentions("of micro-batch", "stage 1 on rank 1"));
  EXPECT_THAT(job.err, mentions("for rank 1"));
}

TEST_P(Faults, ASaveThatWasNotWaitedForIsFinished) {
  for (const int ranks : {1, 2}) {
    for (const std::string end : {"returns", "exits", "throws"}) {
      const TempDir folder;
      const Outcome job = run(launch(ranks) + scenario("saves-and-" + end, folder.path()));
      EXPECT_EQ(job.status, end == "throws" ? 1 : 0) << job.err;
      const Outcome merged =
          run({program("muster"), "merge-weights", folder.path(), folder / "out"});
      EXPECT_EQ(merged.status, 0) << end << ": " << merged.err;
    }
  }
}

TEST(Speed, ARankThatIsSteadilySlowerIsNamedOnce) {
  const Outcome job = run(launch(3) + scenario("is-slow", "steadily"));
  EXPECT_THAT(job.err, mentions("rank 1 on "));
  EXPECT_EQ(occurrences(job.err, "steadily slower"), 1U);
  EXPECT_EQ(run(launch(3) + scenario("is-slow", "once")).err, "");
}

TEST(Errors, OutliveAWrapperThatSucceedsReachTheLogAndSteerNoTerminal) {
  const TempDir logs;
  const Outcome job =
      run(launch(1) + Command{"--log-dir", logs.path(), "sh", "-c", R"("$@"; true)", "-"} +
          scenario("throws-escapes"));
  const std::string shown = "a \\x1b[2J name\n  and a line\n";
  EXPECT_EQ(job.status, 0);
  EXPECT_THAT(job.err, mentions("error on rank 0: " + shown));
  EXPECT_THAT(read_file(logs / "rank-0.log"), mentions("error: " + shown));
  EXPECT_EQ(std::filesystem::status(logs / "rank-0.log").permissions(),
            std::filesystem::perms::owner_read | std::filesystem::perms::owner_write);
}

TEST_P(Faults, AKilledRankIsTheFirstFailure) {
  const Outcome job = run(launch(3) + scenario("is-killed"));
  EXPECT_EQ(job.status, 128 + SIGKILL);
  EXPECT_THAT(job.err, mentions("first failure: rank 1", "SIGKILL"));
}

TEST_P(Faults, ARankThatEndsEarlyWithoutFailingIsNamedLongBeforeTheTimeout) {
  const Outcome job = run(launch(2) + scenario("returns"));
  EXPECT_EQ(job.status, 1);
  EXPECT_THAT(job.err, mentions("rank 1 ended while rank 0 was waiting", "gradient bucket"));
}

TEST_P(Faults, AStalledRankIsNamedAtTheTimeout) {
  const Outcome job = run(launch(3) + Command{"--timeout", timeout()} + scenario("stalls"));
  EXPECT_EQ(job.status, 1);
  EXPECT_THAT(job.err, mentions("waited " + timeout() + " s for rank 1,", "--timeout"));
}

TEST_P(Faults, SoIsRankZero) {
  const Outcome job = run(launch(2) + Command{"--timeout", timeout()} + scenario("rank-0-stalls"));
  EXPECT_THAT(job.err, mentions("s for rank 0,"));
}

TEST_P(Faults, AndOneThatNeverArrives) {
  for (const std::string rank : {"0", "1"}) {
    const Outcome job = run(launch(2) + Command{"--timeout", "3"} + instead_on(rank, "sleep 500") +
                            scenario("trains"));
    EXPECT_EQ(job.status, 1);
    EXPECT_THAT(job.err, mentions(GetParam() == "mpi" ? "MPI did not connect"
                                                      : "rank " + rank + " did not arrive"));
  }
}

TEST_P(Faults, ACollectiveBetweenTheHostsNamesAnEndedOrAStalledRankToo) {
  EXPECT_THAT(run(launch(2) + scenario("returns", "weighted")).err,
              mentions("rank 1 ended while rank 0 was waiting", "weighing"));
  EXPECT_THAT(run(launch(3) + Command{"--timeout", timeout()} + scenario("sleeps", "weighted")).err,
              mentions("waited " + timeout() + " s for rank 1,", "weighing"));
}

TEST_P(Faults, OneThatEndsWithoutArrivingIsNamedLongBeforeTheTimeout) {
  for (const std::string rank : {"0", "1"}) {
    const Outcome job = run(launch(2) + instead_on(rank, "true") + scenario("trains"));
    EXPECT_EQ(job.status, 1);
    EXPECT_THAT(job.err, mentions("rank " + rank + " ended without making a muster::Accelerator"));
  }
}

TEST_P(Faults, RanksThatDisagreeSayWhatEachWasDoing) {
  EXPECT_THAT(run(launch(2) + scenario("gathers-other-shapes")).err,
              mentions("rank 0: gather() (all-gather, float32 [2, 2, 3])",
                       "rank 1: gather() (all-gather, float32 [2, 3, 2])"));
  EXPECT_THAT(
      run(launch(2) + scenario("gathers-other-types")).err,
      mentions("rank 0: gather() (all-gather, float32", "rank 1: gather() (all-gather, int32"));
  EXPECT_THAT(run(launch(2) + scenario("makes-other-calls")).err,
              mentions("rank 0: gather()", "rank 1: reduce()"));
  // The blocks are all of one size, so nothing but their names tells them apart.
  EXPECT_THAT(run(launch(2) + kFsdpBySize + scenario("skips-a-block")).err,
              mentions("out of step", "unit 'blocks."));
  EXPECT_THAT(run(launch(2) + kFsdpBySize + scenario("ends-a-window-alone")).err,
              mentions("out of step", "leaves its accumulation window open"));
  EXPECT_THAT(run(launch(2) + kFsdpBySize + Command{"--fsdp-shared-memory=false"} +
                  scenario("reads-a-cast-weight-alone"))
                  .err,
              mentions("out of step", "rank 1: all-gathering unit 'blocks.3' again in float32"));

  const TempDir folder;
  EXPECT_THAT(run(launch(2) + kFsdpBySize + scenario("saves-alone", folder / "model")).err,
              mentions("rank 0: all-gathering", "rank 1: comparing the replicas before a save"));
  EXPECT_THAT(
      run(launch(2) + kFsdpBySize + scenario("checkpoints-alone", folder / "model")).err,
      mentions("rank 0: all-gathering", "rank 1: looking for what a checkpoint would lack"));
  for (const char* name : {"runs-another-model", "saves-another-model"}) {
    EXPECT_THAT(run(launch(2) + kFsdpBySize + scenario(name, folder / "model")).err,
                mentions("out of step", "for model 2"));
  }
  EXPECT_FALSE(std::filesystem::exists(folder / "model"));
}

TEST_P(Faults, AGroupHasTheSameChecks) {
  EXPECT_THAT(
      run(launch(3) + scenario("disturbs-a-group", "differs")).err,
      mentions("out of step", "rank 1: all_reduce()", "rank 2: all_gather()", "in the group of"));
  EXPECT_THAT(run(launch(3) + scenario("disturbs-a-group", "leaves")).err,
              mentions("out of step", "rank 1: all_reduce()", "wait_for_everyone()"));
  EXPECT_THAT(
      run(launch(3) + Command{"--timeout", timeout()} + scenario("disturbs-a-group", "stalls")).err,
      mentions("s for rank 2,", "all_reduce()"));
}

INSTANTIATE_TEST_SUITE_P(With, Faults,
                         testing::ValuesIn(cpu_backends() + network_backends() +
                                           Command{"mock", "gpu"}),
                         [](const auto& test) { return test.param; });

TEST(Errors, EndAJobThatEvenAnAbortCannotFreeFromTheDriver) {
  const Outcome job = run(Command{"env", "TEST_DEVICE=mock", "MOCK_ABORT_HANGS=1"} + launch(2) +
                          Command{"--timeout", "5"} + scenario("is-stuck-in-the-driver"));
  EXPECT_EQ(job.status, 128 + SIGABRT);
  EXPECT_THAT(job.err, mentions("a lonely barrier", "rank 1", "stuck in its device's driver"));
}

TEST(Environment, OneThatOnlyHalfDescribesAJobIsRefused) {
  const std::vector<std::pair<Command, std::string>> cases = {
      {{"WORLD_SIZE=2"}, "RANK is not set"},
      {{"WORLD_SIZE=2", "RANK=2"}, "RANK is '2'"},
      {{"OMPI_COMM_WORLD_SIZE=2"}, "OMPI_COMM_WORLD_RANK is not set"},
      {{"CUDA_VISIBLE_DEVICES=", "MUSTER_CPU=false", "MUSTER_BACKEND=nccl"},
       "this job asks for GPUs"},
      {{"WORLD_SIZE=2", "RANK=0", "MASTER_PORT=1", "MUSTER_BACKEND=mpi"}, "MPI"},
      {{"OMPI_COMM_WORLD_SIZE=2", "OMPI_COMM_WORLD_RANK=0", "OMPI_COMM_WORLD_LOCAL_SIZE=1"},
       "set MASTER_ADDR"},
      {{"MUSTER_USE_FSDP=maybe"}, "MUSTER_USE_FSDP is 'maybe'"}};
  for (const auto& [variables, cause] : cases) {
    const Outcome job = run(Command{"env"} + variables + scenario("trains"));
    EXPECT_EQ(job.status, 1);
    EXPECT_THAT(job.err, mentions(cause));
  }
}

Command under_ulimit(const std::string& limit) {
  return {"sh", "-c", "ulimit " + limit + R"( && exec "$@")", "-"};
}

TEST(Memory, ASmallModelNeedsFewAddresses) {
#ifdef __SANITIZE_ADDRESS__
  GTEST_SKIP() << "the sanitizer reserves terabytes";
#endif
  const Outcome job = run(under_ulimit("-v 4000000") + launch(2) + scenario("trains"));
  EXPECT_EQ(job.status, 0) << job.err;
}

TEST(Memory, WhatALimitKeepsOutOfSharedMemoryIsStillExchanged) {
  // In blocks of 512 bytes: the header and the staging area, and 4 KiB for tensors.
  const Outcome job = run(under_ulimit("-f 2072") + launch(2) +
                          Command{program("rank-tests"), "--gtest_filter=Collectives*-*Billion*"});
  EXPECT_EQ(job.status, 0) << job.out << job.err;
}

TEST(Memory, NoRankHoldsTheWholeModelToLoadOrSaveIt) {
  const TempDir folder;
  TensorMap blocks;
  for (int i = 0; i < 16; ++i) blocks[std::to_string(i) + ".weight"] = torch::randn({2048, 2048});
  save_tensors(blocks, folder / "model.safetensors");
  for (const char* mode : {"loads-through-rank-0", "loads-sliced"}) {
    const Outcome job = run(launch(4) + Command{"--use-fsdp"} + scenario(mode, folder.path()));
    ASSERT_EQ(lines_of(job.out).size(), 4U) << job.err;
    // A quarter of the 256 MiB, and the pieces under way: two to load, and one from each other
    // rank.
    for (const std::string& mib : lines_of(job.out)) EXPECT_LE(std::stoi(mib), 64 + 32) << mode;
    expect_close(load_tensors(folder / "saved"), blocks, 0);
  }
}

}  // namespace
}  // namespace muster::test
