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

TEST(Example, TheCodeOnParallelismRunsAndLearns) {
  const Outcome job =
      run(launch(4) + Command{"--tp-size", "2", program("muster-example-parallel")});
  ASSERT_EQ(job.status, 0) << job.err;
  EXPECT_THAT(job.out, mentions("it has learnt", "scores of [4, 8]", "[rank 3] received 3"));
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
