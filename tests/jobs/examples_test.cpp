#include "base/network.h"
#include "tests/support/matchers.h"
#include "tests/support/subprocess.h"
#include "tests/support/tensors.h"

namespace muster::test {
namespace {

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

TEST(Example, SoDoesThePlainLoopThatItIsMadeFrom) {
  const TempDir folder;
  ASSERT_EQ(run({"env", "-C", folder.path(), program("muster-example-plain")}).status, 0);
  torch::nn::Linear model(8, 1);
  torch::load(model, folder / "trained.pt");
  EXPECT_TRUE(close(model->weight, torch::ones({1, 8}), 1e-4));
}

TEST(Example, PlansToShardAQuantisedBaseThatNoRankCouldHoldWhole) {
  EXPECT_THAT(run({program("muster-example-lean")}).out, mentions("--use-fsdp", "batches of 32"));
}

TEST(Example, EachStepOfTheTutorialLearnsWhatThePlainProgramDoes) {
  const auto scores_of = [](const std::vector<Command>& commands) {
    const TempDir folder;
    std::vector<double> scores;
    for (const Command& command : commands) {
      const Outcome job = run(Command{"env", "-C", folder.path()} + command);
      EXPECT_EQ(job.status, 0) << job.err;
      for (const std::string& line : lines_of(job.out)) {
        EXPECT_THAT(line, testing::StartsWith(fmt::format("epoch {}: ", scores.size() + 1)));
        scores.push_back(std::stod(line.substr(line.find(':') + 1)));
      }
    }
    EXPECT_EQ(list_tensors(folder / "digits.pt").size(), 8U);
    return scores;
  };
  const std::vector<double> plain = scores_of({{program("muster-example-digits-plain")}});
  ASSERT_EQ(plain.size(), 4U);
  EXPECT_GT(plain.back(), 900);
  // Sums in another order move a few images that lie between two classes.
  const auto as_plain = testing::Pointwise(testing::DoubleNear(10), plain);
  const std::string digits = program("muster-example-digits");
  EXPECT_THAT(scores_of({launch(2) + Command{digits}}), as_plain);
  EXPECT_THAT(
      scores_of({launch(2) + Command{"--use-fsdp", digits, "2"}, launch(4) + Command{digits}}),
      as_plain);
}

TEST(Example, TheCodeOnPipelinesLearnsAloneAndOnTwoStages) {
  for (const Command& start : {Command{}, launch(2) + Command{"--pp-size", "2"}}) {
    const Outcome job = run(start + Command{program("muster-example-pipeline")});
    ASSERT_EQ(job.status, 0) << job.err;
    // An output of 0 would be off by 1 / 64.
    EXPECT_LT(std::stod(job.out), 1e-3);
  }
}

TEST(Example, TheCodeOnParallelismRunsAndLearns) {
  const Outcome job =
      run(launch(4) + Command{"--tp-size", "2", program("muster-example-parallel")});
  ASSERT_EQ(job.status, 0) << job.err;
  EXPECT_THAT(job.out, mentions("it has learnt", "scores of [4, 8]", "[rank 3] received 3"));
}

TEST(Example, ActorsLearnFromAShardedLearner) {
  const Descriptor reservation = Address::resolve(kLoopback, 0).bind();
  const std::string port = std::to_string(Address::local_end(reservation).port());
  const Outcome job = run(launch(4) + Command{program("muster-example-actors"), port});
  ASSERT_EQ(job.status, 0) << job.err;
  EXPECT_THAT(job.out, testing::ContainsRegex("win (9[0-9]|100)% of"));
}

TEST(Example, AnMpiSolverTrainsOnTwoOfItsFourRanks) {
  if (cpu_backends().back() != "mpi") GTEST_SKIP() << "this build has no MPI";
  const Outcome job =
      run(launch(4) + Command{"--backend", "mpi", program("muster-example-solver")});
  ASSERT_EQ(job.status, 0) << job.err;
  EXPECT_EQ(job.out, "2 ranks learnt the stencil [20, 50, 20] / 100\n");
}

TEST(Example, ACProgramFitsALineInItsOwnMemoryAndResumes) {
  const TempDir folder;
  const Command fit = {program("muster-example-c"), folder / "checkpoints"};
  const Outcome job = run(launch(2) + Command{"--use-fsdp"} + fit);
  ASSERT_EQ(job.status, 0) << job.err;
  EXPECT_THAT(lines_of(job.out),
              testing::UnorderedElementsAre("rank 0, from step -1: 3.000 x + -1.000",
                                            "rank 1, from step -1: 3.000 x + -1.000"));
  EXPECT_EQ(run(fit).out, "rank 0, from step 200: 3.000 x + -1.000\n");
  EXPECT_THAT(run({program("muster-example-c"), ""}).err, mentions("muster_load_state: ", "empty"));
}

TEST(Example, TheCodeOfTheManualRunsAndLearns) {
  const Command sharded = {"--use-fsdp", "--activation-checkpointing=true"};
  for (const Command& start : {Command{}, launch(2) + sharded}) {
    const TempDir folder;
    const Outcome job = run(Command{"env", "-C", folder.path()} + start +
                            Command{program("muster-example-manual")});
    ASSERT_EQ(job.status, 0) << job.err;
    EXPECT_THAT(job.out, testing::ContainsRegex("(18|19|20)[0-9] of 203 are right"));
    EXPECT_THAT(job.out, mentions("captions of [8, 5]"));
    EXPECT_TRUE(std::filesystem::exists(folder / "checkpoints"));
    expect_close(load_tensors(folder / "trained"), load_tensors(folder / "pretrained"), 0);
  }
}

}  // namespace
}  // namespace muster::test
