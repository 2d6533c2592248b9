#include <sys/ptrace.h>
#include <sys/wait.h>

#include <csignal>
#include <deque>

#include "base/network.h"
#include "tests/launcher/shell.h"

namespace muster::test {
namespace {

/// All of it holds whether the launcher starts the ranks itself or through mpirun.
class Supervision : public testing::TestWithParam<std::string> {
 protected:
  static Command launch(int ranks) {
    return test::launch(ranks) + Command{"--backend", GetParam()};
  }
};

TEST_P(Supervision, ReportsTheFirstFailureAndEndsWithItsStatus) {
  const Outcome job =
      run(launch(3) +
          shell("[ $RANK = 1 ] || exec sleep 500; seq 100 130; printf 'last words'; exit 3"));
  EXPECT_EQ(job.status, 3);
  EXPECT_THAT(job.err, mentions("first failure: rank 1", "code 3", "| 130\n    | last words",
                                "Stopped by the launcher: ranks 0, 2"));
  EXPECT_THAT(job.err, testing::Not(testing::AnyOf(mentions("| 110"), mentions("memory"))));
}

TEST_P(Supervision, AVariableThatAFlagOverridesIsNotRead) {
  const Outcome job =
      run(Command{"env", "MUSTER_MIXED_PRECISION=fp8"} + launch(2) +
          Command{"--mixed-precision", "bf16", "printenv", "MUSTER_MIXED_PRECISION"});
  EXPECT_EQ(job.status, 0) << job.err;
  EXPECT_EQ(occurrences(job.out, "bf16"), 2U);
}

TEST_P(Supervision, OffersHostMemoryForAnUnexplainedKill) {
  const Outcome job = run(launch(2) + shell("[ $RANK = 1 ] && kill -KILL $$; exec sleep 500"));
  EXPECT_EQ(job.status, 128 + SIGKILL);
  EXPECT_THAT(job.err, mentions("rank 1", "SIGKILL", "host ran out of memory", "launcher: rank 0"));
}

TEST_P(Supervision, KillsRanksThatIgnoreTheRequestAfterAFailure) {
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

TEST_P(Supervision, NoSignalToTheLauncherLeavesAProcessBehind) {
  for (const int signal : {SIGINT, SIGTERM, SIGKILL}) {
    Subprocess job(launch(2) + shell(kWithChild));
    const std::vector<pid_t> pids = wait_for_pids(job, 4);
    ::kill(job.pid(), signal);
    EXPECT_EQ(job.wait().status, 128 + signal);
    EXPECT_TRUE(all_end(pids)) << signal;
  }
}

TEST_P(Supervision, ASuccessfulJobLeavesNoProcessBehindEither) {
  Subprocess job(launch(2) + shell("sleep 500 & echo $!"));
  const std::vector<pid_t> pids = wait_for_pids(job, 2);
  EXPECT_EQ(job.wait().status, 0);
  EXPECT_TRUE(all_end(pids));
}

TEST_P(Supervision, RanksGetTheGracePeriodAndNoMore) {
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

TEST_P(Supervision, AProgramMaySaveOnEitherInterruptEvenBehindAWrapperThatItEnds) {
  const std::string saver =
      "trap 'sleep 0.5; echo saved; exit' INT TERM; echo $$; while :; do sleep 0.1; done";
  for (const int signal : {SIGINT, SIGTERM}) {
    Subprocess job(launch(2) + Command{"--grace-period", "30"} + shell(R"("$@"; true)") +
                   Command{"-"} + shell(saver));
    wait_for_pids(job, 2);
    ::kill(job.pid(), signal);
    const Outcome outcome = job.wait();
    EXPECT_EQ(outcome.status, 128 + signal);
    EXPECT_EQ(occurrences(outcome.out, "saved"), 2U);
  }
}

TEST_P(Supervision, ASecondCtrlCEndsTheJobWithoutItsGracePeriod) {
  Subprocess job(launch(2) + Command{"--grace-period", "500"} +
                 shell("trap 'sleep 0.2; echo $$' INT; echo $$; while :; do sleep 0.1; done"));
  const std::vector<pid_t> pids = wait_for_pids(job, 2);
  ::kill(job.pid(), SIGINT);
  wait_for_pids(job, 4);
  ::kill(job.pid(), SIGINT);
  EXPECT_EQ(job.wait().status, 128 + SIGINT);
  EXPECT_TRUE(all_end(pids));
}

TEST_P(Supervision, UserSignalsReachEveryRank) {
  Subprocess job(launch(2) + shell(std::string("trap 'echo told; exit 0' USR1; ") + kWithChild));
  wait_for_pids(job, 4);
  ::kill(job.pid(), SIGUSR1);
  const Outcome outcome = job.wait();
  EXPECT_EQ(outcome.status, 0);
  EXPECT_EQ(occurrences(outcome.out, "told"), 2U);
}

TEST_P(Supervision, RestartsAllRanksUntilTheyGetThroughOrTheLimitIsReached) {
  const auto fail_twice = [](const std::string& limit) {
    return run(launch(2) + Command{"--max-restarts", limit} +
               shell("[ $TORCHELASTIC_RESTART_COUNT = 2 ] && exec echo done $RANK; [ $RANK = 1 ] "
                     "&& exit 3; exec sleep 500"));
  };
  const Outcome enough = fail_twice("5");
  EXPECT_EQ(enough.status, 0);
  EXPECT_THAT(lines_of(enough.out), testing::UnorderedElementsAre("done 0", "done 1"));
  EXPECT_THAT(enough.err, mentions("first failure: rank 1", "restart 2 of 5"));
  const Outcome too_few = fail_twice("1");
  EXPECT_EQ(too_few.status, 3);
  EXPECT_EQ(occurrences(too_few.err, "first failure"), 2U);
}

TEST_P(Supervision, NeitherAMissingProgramNorAnInterruptIsRestarted) {
  const Command restarting = launch(2) + Command{"--max-restarts", "3"};
  const Outcome missing = run(restarting + Command{"muster-no-such-program"});
  EXPECT_EQ(missing.status, 127);
  EXPECT_THAT(lines_of(missing.err), testing::ElementsAre(mentions("not on the PATH")));
  Subprocess job(restarting + shell(kWithChild));
  wait_for_pids(job, 4);
  ::kill(job.pid(), SIGTERM);
  EXPECT_EQ(job.wait().err, "muster: the job was stopped by SIGTERM\n");
}

TEST_P(Supervision, ALineEndInANameCannotForgeAMessage) {
  const Outcome job = run(launch(1) + Command{"absent\nmuster: all is well"});
  EXPECT_THAT(job.err, mentions("'absent\n  muster: all is well'"));
}

TEST_P(Supervision, EachRankHasALogThatLaterRunsAddTo) {
  const TempDir folder;
  for (int round = 0; round < 2; ++round) {
    const Outcome job = run(launch(2) + Command{"--log-dir", folder / "new/logs"} +
                            shell("echo out $RANK; sleep 0.1; echo err $RANK >&2"));
    EXPECT_THAT(job.out, mentions("out 0", "out 1"));
  }
  EXPECT_EQ(read_file(folder / "new/logs/rank-1.log"), "out 1\nerr 1\nout 1\nerr 1\n");
}

TEST_P(Supervision, ALogThatCannotBeWrittenGivesItsCauseBeforeAnyRankStarts) {
  const TempDir folder;
  write_file(folder / "file", "");
  std::filesystem::create_directories(folder / "logs/rank-1.log");
  for (const auto& [logs, cause] :
       {std::pair<std::string, std::string>("file/logs", "cannot be made: Not a directory"),
        {"logs", "Is a directory"}}) {
    const Outcome job =
        run(launch(2) + Command{"--log-dir", folder / logs, "touch", folder / "started"});
    EXPECT_NE(job.status, 0);
    EXPECT_THAT(job.err, mentions(cause, "--log-dir"));
    EXPECT_FALSE(std::filesystem::exists(folder / "started"));
  }
}

TEST_P(Supervision, ArgumentsAndOutputNeedNotBeText) {
  const std::string odd = "a \xff : -n";
  const Outcome job =
      run(launch(1) + shell(R"(printf '%s|' "$@"; exit 3)") + Command{"-", odd, ":", ""});
  EXPECT_THAT(job.err, mentions("| " + odd + "|:||"));
}

TEST_P(Supervision, ASuspendedLauncherSuspendsItsRanks) {
  Subprocess job(launch(2) + shell(kWithChild));
  const std::vector<pid_t> pids = wait_for_pids(job, 4);
  const auto is_stopped = [](pid_t pid) {
    return read_file("/proc/" + std::to_string(pid) + "/status").find("State:\tT") !=
           std::string::npos;
  };
  ::kill(job.pid(), SIGTSTP);
  ASSERT_TRUE(
      eventually([&] { return is_stopped(job.pid()) && std::ranges::all_of(pids, is_stopped); }));
  ::kill(job.pid(), SIGCONT);
  EXPECT_TRUE(eventually([&] { return std::ranges::none_of(pids, is_stopped); }));
}

TEST_P(Supervision, ASuspendedRankThatNobodyWaitsForIsNamedButASlowOneMayFinish) {
  const Command brief = launch(2) + Command{"--timeout", "2"};
  Subprocess slow(brief + shell("[ $RANK = 0 ] || sleep 7"));
  const Outcome job = run(brief + shell("[ $RANK = 0 ] || kill -STOP $$"));
  EXPECT_EQ(job.status, 1);
  EXPECT_THAT(job.err, mentions("rank 1 has been suspended"));
  EXPECT_EQ(slow.wait().status, 0);
}

TEST(Launchers, DoNotWaitForEverForARankThatCannotBeKilled) {
  Subprocess job(launch(1) + Command{"--timeout", "2", "--grace-period", "0.1"} +
                 shell("echo $$; exec sleep 500"));
  const pid_t rank = wait_for_pids(job, 1).at(0);
  // Its parent does not learn of its end before its debugger has.
  if (::ptrace(PTRACE_SEIZE, rank, nullptr, nullptr) != 0) GTEST_SKIP() << "tracing is forbidden";
  ::kill(job.pid(), SIGTERM);
  const Outcome outcome = job.wait();
  ::waitpid(rank, nullptr, __WALL);
  EXPECT_EQ(outcome.status, 128 + SIGTERM);
  EXPECT_THAT(outcome.err, mentions("rank 0", "outlasts SIGKILL"));
}

TEST(Launchers, OneThatStaysSuspendedIsNamedByTheOther) {
  const Descriptor reservation = Address::resolve(kLoopback, 0).bind();
  for (const std::size_t stopped : {0U, 1U}) {
    std::deque<Subprocess> jobs;
    for (const int machine : {0, 1}) {
      jobs.emplace_back(launch_machine(machine, 2, 2, Address::local_end(reservation).port()) +
                        Command{"--timeout", "3"} + shell("echo $$; sleep 2"));
    }
    for (const Subprocess& job : jobs) wait_for_pids(job, 1);
    ::kill(jobs[stopped].pid(), SIGSTOP);
    const Outcome other = jobs[1 - stopped].wait();
    EXPECT_EQ(other.status, 1);
    EXPECT_THAT(other.err, mentions("lost machine " + std::to_string(stopped), "not answered"));
  }
}

INSTANTIATE_TEST_SUITE_P(With, Supervision, testing::ValuesIn(cpu_backends()),
                         [](const auto& test) { return test.param; });

}  // namespace
}  // namespace muster::test
