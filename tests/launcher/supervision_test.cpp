#include <algorithm>
#include <csignal>

#include "tests/launcher/shell.h"

namespace muster::test {
namespace {

/// Each rank prints its own process id and that of a child, and both outlive any test.
constexpr const char* kWithChild = "sleep 500 & echo $!; echo $$; wait";

std::vector<pid_t> wait_for_pids(const Subprocess& job, std::size_t count) {
  EXPECT_TRUE(eventually([&] { return occurrences(job.out(), "\n") == count; }));
  std::vector<pid_t> pids;
  for (const std::string& line : lines_of(job.out())) pids.push_back(std::stoi(line));
  return pids;
}

bool all_end(const std::vector<pid_t>& pids) {
  return eventually([&] { return std::ranges::none_of(pids, is_running); });
}

TEST(Supervision, ReportsTheFirstFailureAndEndsWithItsStatus) {
  const Outcome job =
      run(launch(3) +
          shell("[ $RANK = 1 ] || exec sleep 500; seq 100 130; printf 'last words'; exit 3"));
  EXPECT_EQ(job.status, 3);
  EXPECT_THAT(job.err, mentions("first failure: rank 1", "code 3", "| 130\n    | last words",
                                "Stopped by the launcher: ranks 0, 2"));
  EXPECT_THAT(job.err, testing::Not(testing::AnyOf(mentions("| 110"), mentions("memory"))));
}

TEST(Supervision, OffersHostMemoryForAnUnexplainedKill) {
  const Outcome job = run(launch(2) + shell("[ $RANK = 1 ] && kill -KILL $$; exec sleep 500"));
  EXPECT_EQ(job.status, 128 + SIGKILL);
  EXPECT_THAT(job.err, mentions("rank 1", "SIGKILL", "host ran out of memory", "launcher: rank 0"));
}

TEST(Supervision, KillsRanksThatIgnoreTheRequestAfterAFailure) {
  const TempDir folder;
  const Outcome job =
      run(launch(2) + Command{"--grace-period", "500"} +
          shell("if [ $RANK = 0 ]; then trap '' TERM; touch \"$0\"; exec sleep 500; fi; "
                "until [ -e \"$0\" ]; do sleep 0.01; done; kill -USR2 $$") +
          Command{folder / "ready"});
  EXPECT_EQ(job.status, 128 + SIGUSR2);
  EXPECT_THAT(job.err, mentions("first failure: rank 1", "SIGUSR2"));
  EXPECT_THAT(job.err, testing::Not(mentions("memory")));
}

TEST(Supervision, NoSignalToTheLauncherLeavesAProcessBehind) {
  for (const int signal : {SIGINT, SIGTERM, SIGKILL}) {
    Subprocess job(launch(2) + shell(kWithChild));
    const std::vector<pid_t> pids = wait_for_pids(job, 4);
    ::kill(job.pid(), signal);
    EXPECT_EQ(job.wait().status, 128 + signal);
    EXPECT_TRUE(all_end(pids)) << signal;
  }
}

TEST(Supervision, ASuccessfulJobLeavesNoProcessBehindEither) {
  Subprocess job(launch(2) + shell("sleep 500 & echo $!"));
  const std::vector<pid_t> pids = wait_for_pids(job, 2);
  EXPECT_EQ(job.wait().status, 0);
  EXPECT_TRUE(all_end(pids));
}

TEST(Supervision, RanksGetTheGracePeriodAndNoMore) {
  const auto stop = [](const std::string& grace, const std::string& work) {
    Subprocess job(launch(1) + Command{"--grace-period", grace} +
                   shell("trap 'sleep " + work + "; echo saved; exit' TERM; " + kWithChild));
    wait_for_pids(job, 2);
    ::kill(job.pid(), SIGTERM);
    return job.wait();
  };
  EXPECT_THAT(stop("30", "1.5").out, mentions("saved"));
  const Outcome late = stop("0.2", "30");
  EXPECT_THAT(late.out, testing::Not(mentions("saved")));
  EXPECT_THAT(late.err, mentions("SIGTERM", "rank 0 did not end in time"));
}

TEST(Supervision, UserSignalsReachEveryRank) {
  Subprocess job(launch(2) + shell(std::string("trap 'echo told; exit 0' USR1; ") + kWithChild));
  wait_for_pids(job, 4);
  ::kill(job.pid(), SIGUSR1);
  const Outcome outcome = job.wait();
  EXPECT_EQ(outcome.status, 0);
  EXPECT_EQ(occurrences(outcome.out, "told"), 2U);
}

}  // namespace
}  // namespace muster::test
