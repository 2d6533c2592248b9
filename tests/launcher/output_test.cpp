#include <fcntl.h>
#include <sys/stat.h>

#include <csignal>

#include "base/descriptor.h"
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

/// The parameter is a back end. The launcher writes to a pipe whose reader the test plays.
class Readers : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    ASSERT_EQ(::mkfifo(pipe.c_str(), 0600), 0);
    reader = Descriptor(::open(pipe.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
  }

  Command redirected(const std::string& redirection, const std::string& rank) const {
    return shell("exec \"$@\" " + redirection) + Command{pipe} + launch(1) +
           Command{"--backend", GetParam(), "--timeout", "3", "--grace-period", "500"} +
           shell(rank) + Command{folder / "mark"};
  }
  bool is_marked(const std::string& suffix = "") const {
    return eventually([&] { return std::filesystem::exists(folder / ("mark" + suffix)); });
  }

  const TempDir folder;
  const std::string pipe = folder / "pipe";
  Descriptor reader;
};

TEST_P(Readers, AFullDiskLetsTheRanksFinishButFailsTheJob) {
  const Outcome job = run(redirected(">/dev/full", R"(seq 100000; touch "$0")"));
  EXPECT_TRUE(is_marked());
  EXPECT_EQ(job.status, 1);
  EXPECT_THAT(job.err, mentions("output for standard output was lost: No space left"));
}

TEST_P(Readers, OneThatIsSlowerThanTheTimeoutGetsEverything) {
  Subprocess job(redirected(R"(>"$0")", "seq 100000"));
  const Outcome read = run(shell(R"(sleep 6; wc -l <"$0")") + Command{pipe});
  EXPECT_EQ(read.out, "100000\n");
  EXPECT_EQ(job.wait().status, 0);
}

TEST_P(Readers, OneThatNeverReadsKeepsNeitherARankFromSavingNorTheLauncherFromEnding) {
  for (const std::string both : {"", " 2>&1"}) {
    std::filesystem::remove(folder / "mark");
    std::filesystem::remove(folder / "mark.saved");
    // The child makes the mark. One that was forked after it could miss the signal.
    Subprocess job(redirected(
        R"(>"$0")" + both,
        R"(trap 'seq 100000; touch "$0.saved"; exit' TERM; (touch "$0"; exec sleep 500) & wait)"));
    ASSERT_TRUE(is_marked());
    ::kill(job.pid(), SIGTERM);
    const Outcome outcome = job.wait();
    EXPECT_EQ(outcome.status, 128 + SIGTERM);
    EXPECT_TRUE(is_marked(".saved"));
    if (both.empty()) {
      EXPECT_THAT(outcome.err, mentions("SIGTERM", "it was not being read"));
    }
  }
}

TEST_P(Readers, NorDoesItOnceTheRanksHaveEnded) {
  Subprocess job(redirected(R"(>"$0" 2>&1)", R"(seq 20000; touch "$0")"));
  ASSERT_TRUE(is_marked());
  ::sleep(1);
  ::kill(job.pid(), SIGTERM);
  EXPECT_NE(job.wait().status, 0);
}

TEST_P(Readers, OneThatCtrlCHasEndedDoesNotTakeTheRanksWithIt) {
  Subprocess job(redirected(
      R"(>"$0")", R"(trap 'echo a; sleep 0.5; seq 100000 && touch "$0.saved"; exit' INT; )"
                  R"(touch "$0"; while :; do sleep 0.1; done)"));
  ASSERT_TRUE(is_marked());
  reader.close();
  ::kill(job.pid(), SIGINT);
  EXPECT_EQ(job.wait().status, 128 + SIGINT);
  EXPECT_TRUE(is_marked(".saved"));
}

INSTANTIATE_TEST_SUITE_P(With, Readers, testing::ValuesIn(cpu_backends()),
                         [](const auto& test) { return test.param; });

}  // namespace
}  // namespace muster::test
