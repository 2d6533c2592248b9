// Launchers of an elastic job that meet on loopback, with shell commands for ranks.

#include <csignal>
#include <deque>

#include "base/network.h"
#include "tests/launcher/shell.h"

namespace muster::test {
namespace {

class Elastic : public testing::Test {
 protected:
  void SetUp() override {
    write_file(secret, "a secret that is long enough not to be stretched: 0123456789abcdef");
    std::filesystem::permissions(secret, std::filesystem::perms::owner_all);
  }

  Command launcher(const Command& flags) const {
    return Command{program("muster"),   "launch",  "--num-processes",     "2",
                   "--main-process-ip", kLoopback, "--main-process-port", std::to_string(port),
                   "--secret-file",     secret} +
           flags;
  }

  /// Its ranks say how many they are, and run until `end` is called.
  Subprocess& add(const Command& flags) {
    const Command ranks =
        shell(R"(echo "$RANK of $WORLD_SIZE"; until [ -e "$0" ]; do sleep 0.05; done)");
    const Command first = jobs.empty() ? Command{"--machine-rank", "0"} : Command{};
    return jobs.emplace_back(launcher(first + flags) + ranks + Command{folder / "end"});
  }

  void end() const { write_file(folder / "end", ""); }

  static testing::AssertionResult runs_among(const Subprocess& job, int ranks) {
    const std::string last = " of " + std::to_string(ranks) + "\n";
    if (eventually([&] { return job.out().ends_with(last); })) return testing::AssertionSuccess();
    return testing::AssertionFailure() << job.out() << job.err();
  }

  static testing::AssertionResult says(const Subprocess& job, const std::string& text) {
    if (eventually([&] { return occurrences(job.err(), text) > 0; })) {
      return testing::AssertionSuccess();
    }
    return testing::AssertionFailure() << job.err();
  }

  const TempDir folder;
  const std::string secret = folder / "secret";
  const Descriptor reservation = Address::resolve(kLoopback, 0).bind();
  const int port = Address::local_end(reservation).port();
  std::deque<Subprocess> jobs;
};

TEST_F(Elastic, GrowsToItsMostAndShrinksWithoutUsingUpRestarts) {
  const Command flags = {"--num-machines", "1:2"};
  ASSERT_TRUE(runs_among(add(flags), 2));
  ASSERT_TRUE(runs_among(add(flags), 4));
  ASSERT_TRUE(says(add(flags), "stands by"));
  ::kill(jobs[1].pid(), SIGKILL);
  ASSERT_TRUE(runs_among(jobs[2], 4));
  EXPECT_THAT(jobs[0].err(), mentions("lost machine 1"));
  ::kill(jobs[2].pid(), SIGTERM);
  ASSERT_TRUE(runs_among(jobs[0], 2));
  EXPECT_EQ(jobs[2].wait().status, 128 + SIGTERM);
  end();
  EXPECT_EQ(jobs[0].wait().status, 0);
}

TEST_F(Elastic, OutlivesMachineZeroWhichCanComeBack) {
  const Command flags = {"--num-machines", "2:3"};
  for (int i = 0; i < 3; ++i) add(flags);
  ASSERT_TRUE(runs_among(jobs[1], 6));
  ::kill(jobs[0].pid(), SIGKILL);
  ASSERT_TRUE(runs_among(jobs[1], 4));
  ASSERT_TRUE(runs_among(jobs[2], 4));
  EXPECT_EQ(occurrences(jobs[1].err() + jobs[2].err(), "leads the job from now on"), 1U);
  ASSERT_TRUE(runs_among(add(flags + Command{"--machine-rank", "0"}), 6));
  end();
  for (const int i : {1, 2, 3}) EXPECT_EQ(jobs[i].wait().status, 0);
}

TEST_F(Elastic, ACoordinatorThatWasSuspendedLearnsThatTheJobWentOnAndEnded) {
  const Command flags = {"--num-machines", "1:2", "--heartbeat-timeout", "2"};
  for (int i = 0; i < 2; ++i) add(flags);
  ASSERT_TRUE(runs_among(jobs[1], 4));
  ::kill(jobs[0].pid(), SIGSTOP);
  ASSERT_TRUE(runs_among(jobs[1], 2));
  end();
  EXPECT_EQ(jobs[1].wait().status, 0);
  ::kill(jobs[0].pid(), SIGCONT);
  const Outcome first = jobs[0].wait();
  EXPECT_EQ(first.status, 0);
  EXPECT_EQ(occurrences(first.out, " of 2"), 0U);
  EXPECT_THAT(first.err, mentions("ended without this machine"));
}

TEST_F(Elastic, WithoutASharedFolderOnlyMachineZeroLeads) {
  const Command flags = {"--num-machines", "1:2"};
  add(flags);
  ASSERT_TRUE(runs_among(add(flags + Command{"--rdzv-dir", folder / "own"}), 4));
  ::kill(jobs[0].pid(), SIGKILL);
  ASSERT_TRUE(says(jobs[1], "lost the machine that leads"));
  ASSERT_TRUE(runs_among(add(flags + Command{"--machine-rank", "0"}), 4));
  end();
  const Outcome other = jobs[1].wait();
  EXPECT_EQ(other.status, 0);
  EXPECT_THAT(other.err, testing::Not(mentions("from now on")));
}

TEST_F(Elastic, BelowItsLeastItWaitsAndSaysForWhom) {
  const Command flags = {"--num-machines", "2:3", "--timeout", "4"};
  for (int i = 0; i < 2; ++i) add(flags);
  ASSERT_TRUE(runs_among(jobs[1], 4));
  ::kill(jobs[1].pid(), SIGKILL);
  const Outcome first = jobs[0].wait();
  EXPECT_EQ(first.status, 1);
  EXPECT_THAT(first.err,
              mentions("gave up after 4 s of waiting for 1 more machine", "lost: " + host_name()));
}

TEST_F(Elastic, OnlyTheDataParallelAxisChanges) {
  const Command flags = {"--num-machines", "1:4", "--tp-size", "2", "--pp-size", "2"};
  ASSERT_TRUE(says(add(flags), "waiting for 1 more machine"));
  ASSERT_TRUE(runs_among(add(flags), 4));
  ASSERT_TRUE(says(add(flags), "stands by"));
  ASSERT_TRUE(runs_among(add(flags), 8));
  EXPECT_EQ(occurrences(jobs[0].out(), "of 6"), 0U);
  EXPECT_THAT(run(launcher({"--num-machines", "1:2", "--tp-size", "3", "true"})).err,
              mentions("groups of 3", "1 to 2 machines"));
}

TEST_F(Elastic, FailuresOfItsOwnUseUpTheRestarts) {
  const Outcome job =
      run(launcher({"--num-machines", "1:1", "--max-restarts", "2"}) +
          shell("[ $RANK = 0 ] && exec sleep 500; echo $TORCHELASTIC_RESTART_COUNT; exit 7"));
  EXPECT_EQ(job.status, 7);
  EXPECT_EQ(job.out, "0\n1\n2\n");
  EXPECT_THAT(job.err, mentions("restart 2 of 2"));
}

TEST_F(Elastic, Sigusr1EndsItEvenWhileItWaits) {
  ASSERT_TRUE(says(add({"--num-machines", "2:2"}), "waiting for"));
  ::kill(jobs[0].pid(), SIGUSR1);
  EXPECT_EQ(jobs[0].wait().status, 128 + SIGUSR1);
}

TEST_F(Elastic, CtrlCOnAnyMachineEndsIt) {
  for (int i = 0; i < 2; ++i) add({"--num-machines", "1:2"});
  ASSERT_TRUE(runs_among(jobs[1], 4));
  ::kill(jobs[1].pid(), SIGINT);
  for (Subprocess& job : jobs) EXPECT_EQ(job.wait().status, 128 + SIGINT);
}

TEST_F(Elastic, ThoseThatDoNotFitAreTurnedAwayAndItGoesOn) {
  const Command flags = {"--num-machines", "1:3"};
  ASSERT_TRUE(runs_among(add(flags), 2));
  const Descriptor silent = Address::local_end(reservation).try_connect(Seconds(5));
  const Descriptor garbled = Address::local_end(reservation).try_connect(Seconds(5));
  ASSERT_TRUE(garbled.write_all(std::as_bytes(std::span("GET / HTTP/1.1\r\n\r\n"))));
  EXPECT_THAT(add(flags + Command{"--use-fsdp"}).wait().err, mentions("--use-fsdp is 'false'"));
  EXPECT_THAT(run(launcher(flags) + Command{"true"}).err, mentions("in use by another job"));
  write_file(secret, "another secret that is long enough not to be stretched: 0123456789");
  EXPECT_THAT(add(flags).wait().err, mentions("has another secret"));
  end();
  const Outcome first = jobs[0].wait();
  EXPECT_EQ(first.status, 0);
  EXPECT_EQ(lines_of(first.out).size(), 2U);
  EXPECT_THAT(first.err, mentions("turned away a launcher at 127.0.0.1"));
}

TEST_F(Elastic, ItsRangeIsASettingLikeAnyOther) {
  write_file(folder / "c.toml",
             "format_version = 1\nnum_machines = \"2:4\"\nmain_process_ip = \"a\"\n");
  EXPECT_THAT(
      run({program("muster"), "config", "show", "--json", "--config-file", folder / "c.toml"}).out,
      mentions(R"("num_machines": "2:4")"));
  EXPECT_THAT(run(launcher({"--num-machines", "1:3", "--dry-run", "true"})).out,
              mentions("WORLD_SIZE=6"));
  EXPECT_THAT(run(launcher({"--num-machines", "3:2", "true"})).err, mentions("the smaller first"));
  EXPECT_THAT(run(launcher({"--num-machines", "2-4", "true"})).err, mentions("or MIN:MAX"));
  EXPECT_THAT(run(launcher({"--num-machines", "1:2", "--backend", "mpi", "true"})).err,
              mentions("elastic", "MPI"));
}

}  // namespace
}  // namespace muster::test
