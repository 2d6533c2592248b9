#include "tests/launcher/shell.h"

namespace muster::test {
namespace {

TEST(Output, LinesOfDifferentRanksNeverMix) {
  // Each line is longer than a pipe, and is written in many parts, on both streams.
  const std::string ranks =
      "for i in 1 2 3 4 5; do for fd in 1 2; do (head -c 100000 /dev/zero | tr '\\0' $RANK; echo) "
      ">&$fd; done; done";
  const Outcome job = run(shell("exec \"$@\" 2>&1") + Command{"sh"} + launch(4) + shell(ranks));
  const std::vector<std::string> lines = lines_of(job.out);
  ASSERT_EQ(lines.size(), 40U);
  for (const std::string& line : lines) EXPECT_TRUE(line == std::string(100000, line.front()));
}

TEST(Output, UnfinishedAndRedrawnLinesStayApartToo) {
  const Outcome job = run(launch(2) + shell(R"(printf "$RANK\r"; sleep 0.1; printf $RANK$RANK)"));
  EXPECT_THAT(lines_of(job.out), testing::Each(testing::MatchesRegex("[0\r]+|[1\r]+")));
  EXPECT_THAT(job.out, mentions("00", "11"));
}

TEST(Output, KeepsTheStreamsApartAndTheBytesAsTheyAre) {
  const Outcome job = run(launch(1) + shell(R"(printf 'a\r\n\377\0b'; echo warning >&2)"));
  EXPECT_EQ(job.out, std::string("a\r\n\377\0b", 6));
  EXPECT_EQ(job.err, "warning\n");
}

TEST(Output, AClosedPipeEndsTheJob) {
  const Outcome job = run(shell("\"$@\" | head -n 1") + Command{"sh"} + launch(2) + Command{"yes"});
  EXPECT_EQ(job.out, "y\n");
  EXPECT_THAT(job.err, mentions("first failure"));
}

TEST(Output, AFullDiskDoesNot) {
  const Outcome job =
      run(shell("exec \"$@\" >/dev/full") + Command{"sh"} + launch(2) + Command{"seq", "100000"});
  EXPECT_EQ(job.status, 0);
  EXPECT_EQ(occurrences(job.err, "output is being lost"), 1U);
}

}  // namespace
}  // namespace muster::test
