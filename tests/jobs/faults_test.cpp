#include <csignal>

#include "tests/support/matchers.h"
#include "tests/support/subprocess.h"
#include "tests/support/tensors.h"

namespace muster::test {
namespace {

const Command kFsdpBySize = {"--use-fsdp", "--fsdp-min-num-params", "200"};

Command scenario(const std::string& name, const std::string& argument = "") {
  return {program("rank-tests"), "scenario", name, argument};
}

TEST(Faults, AnExceptionOnOneRankIsTheOneMessage) {
  for (const Command& strategy : {Command{}, kFsdpBySize}) {
    const Outcome job = run(launch(3) + strategy + scenario("throws"));
    EXPECT_EQ(job.status, 1);
    EXPECT_THAT(job.err, mentions("first failure: rank 1"));
    EXPECT_EQ(occurrences(job.err, "cannot be multiplied"), 1U);
    EXPECT_THAT(job.err, testing::Not(mentions("frame #")));
  }
}

TEST(Faults, AKilledRankIsTheFirstFailure) {
  const Outcome job = run(launch(3) + scenario("is-killed"));
  EXPECT_EQ(job.status, 128 + SIGKILL);
  EXPECT_THAT(job.err, mentions("first failure: rank 1", "SIGKILL"));
}

TEST(Faults, ARankThatEndsEarlyWithoutFailingIsNamedLongBeforeTheTimeout) {
  const Outcome job = run(launch(2) + scenario("returns"));
  EXPECT_EQ(job.status, 1);
  EXPECT_THAT(job.err, mentions("rank 1 ended while rank 0 was waiting", "gradient bucket"));
}

TEST(Faults, AStalledRankIsNamedAtTheTimeout) {
  const Outcome job = run(launch(3) + Command{"--timeout", "5"} + scenario("stalls"));
  EXPECT_EQ(job.status, 1);
  EXPECT_THAT(job.err, mentions("waited 5 s for rank 1,", "--timeout"));
}

TEST(Faults, SoIsOneThatNeverArrives) {
  for (const std::string rank : {"0", "1"}) {
    const Outcome job =
        run(launch(2) + Command{"--timeout", "1"} + scenario("never-arrives", rank));
    EXPECT_EQ(job.status, 1);
    EXPECT_THAT(job.err, mentions("rank " + rank + " did not arrive"));
  }
}

TEST(Faults, RanksThatDisagreeSayWhatEachWasDoing) {
  EXPECT_THAT(run(launch(2) + scenario("gathers-other-shapes")).err,
              mentions("rank 0: gather() (all-gather, float32 [2, 2, 3])",
                       "rank 1: gather() (all-gather, float32 [2, 3, 2])"));
  // The blocks are all of one size, so nothing but their names tells them apart.
  EXPECT_THAT(run(launch(2) + kFsdpBySize + scenario("skips-a-block")).err,
              mentions("out of step", "unit 'blocks."));

  const TempDir folder;
  EXPECT_THAT(run(launch(2) + kFsdpBySize + scenario("saves-alone", folder / "model")).err,
              mentions("rank 0: gathering", "rank 1: saving a model"));
  EXPECT_FALSE(std::filesystem::exists(folder / "model"));
}

TEST(Faults, AnEnvironmentThatOnlyHalfDescribesAJobIsRefused) {
  const std::vector<std::pair<Command, std::string>> cases = {
      {{"WORLD_SIZE=2"}, "RANK is not set"},
      {{"WORLD_SIZE=2", "RANK=2"}, "RANK is '2'"},
      {{"OMPI_COMM_WORLD_SIZE=2"}, "mpirun"},
      {{"MUSTER_USE_FSDP=maybe"}, "MUSTER_USE_FSDP is 'maybe'"}};
  for (const auto& [variables, cause] : cases) {
    const Outcome job = run(Command{"env"} + variables + scenario("trains"));
    EXPECT_EQ(job.status, 1);
    EXPECT_THAT(job.err, mentions(cause));
  }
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

TEST(Example, LearnsToAddAloneAndUnderBothStrategies) {
  for (const Command& start : {Command{}, launch(2), launch(3) + Command{"--use-fsdp"}}) {
    const TempDir folder;
    const Outcome job =
        run(Command{"env", "-C", folder.path()} + start + Command{program("muster-example")});
    ASSERT_EQ(job.status, 0) << job.err;
    expect_close(load_tensors(folder / "trained"),
                 {{"weight", torch::ones({1, 8})}, {"bias", torch::zeros({1})}}, 1e-4);
  }
}

}  // namespace
}  // namespace muster::test
