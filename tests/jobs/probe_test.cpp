#include "tests/support/matchers.h"
#include "tests/support/subprocess.h"

namespace muster::test {
namespace {

Outcome probe(int ranks, const Command& words) {
  return run(launch(ranks) + Command{"--timeout", "20", program("probe")} + words);
}

TEST(Loader, ResumesInsideAnEpochInANewJobOfAnotherSize) {
  const TempDir folder;
  const Outcome whole = probe(1, {"epochs", folder / "unused", "99"});
  const Outcome before = probe(2, {"epochs", folder / "state", "6"});
  const Outcome after = probe(3, {"epochs", folder / "state", "99"});
  ASSERT_EQ(lines_of(whole.out).size(), 12U) << whole.err;
  EXPECT_EQ(lines_of(before.out).size(), 6U) << before.err;
  EXPECT_EQ(before.out + after.out, whole.out) << after.err;
}

TEST(Loader, UnevenRanksThatAreNotJoinedGetAnError) {
  const Outcome job = probe(2, {"uneven"});
  EXPECT_EQ(job.status, 1);
  EXPECT_THAT(job.err, mentions("reduce()", "wait_for_everyone()"));
}

TEST(BatchSizeSearch, FailsClearlyIfOtherRanksWentOnToCommunicate) {
  const Outcome job = probe(2, {"runs-out-alone"});
  EXPECT_EQ(job.status, 1);
  EXPECT_THAT(job.err, mentions("find_executable_batch_size()", "try of 128"));
}

TEST(Printing, IsOncePerMachineOrByRank) {
  const Outcome job = probe(2, {"print"});
  std::vector<std::string> lines = lines_of(job.out);
  EXPECT_EQ(std::erase(lines, "[rank 1] own"), 1U);
  EXPECT_THAT(lines, testing::ElementsAre("once 1 {}", "[rank 0] in", "[rank 0] order",
                                          "[rank 1] in", "[rank 1] order", "[rank 0] own"));
}

}  // namespace
}  // namespace muster::test
