// Several launchers that meet on loopback.

#include <csignal>
#include <deque>

#include "base/network.h"
#include "tests/launcher/shell.h"

namespace muster::test {
namespace {

class Machines : public testing::Test {
 protected:
  Command machine(int rank, int machines = 2, int ranks = 4) const {
    return launch_machine(rank, machines, ranks, address.port());
  }

  /// These may run different commands.
  Command named(int rank) const { return machine(rank) + Command{"--rdzv-id", "ours"}; }

  static void wait_until_it_says(const Subprocess& job, const std::string& text) {
    ASSERT_TRUE(eventually([&] { return job.err().find(text) != std::string::npos; })) << job.err();
  }

  /// Runs the launchers side by side, and expects each to end with that status and message.
  static void expect_all_to_end(const std::vector<Command>& commands, int status,
                                const std::string& message) {
    std::deque<Subprocess> jobs(commands.begin(), commands.end());
    for (Subprocess& job : jobs) {
      const Outcome outcome = job.wait();
      EXPECT_EQ(outcome.status, status);
      EXPECT_THAT(outcome.err, mentions(message));
    }
  }

  /// Keeps the port from other tests.
  const Descriptor reservation = Address::resolve(kLoopback, 0).bind();
  const Address address = Address::local_end(reservation);
};

TEST_F(Machines, MeetInAnyOrderAndSayWhomTheyWaitFor) {
  const Command rank = shell(
      "echo $RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE $GROUP_RANK/$GROUP_WORLD_SIZE; echo at "
      "$MASTER_ADDR:$MASTER_PORT");
  Subprocess last(machine(2, 3, 6) + rank);
  wait_until_it_says(last, "waiting for machine 0 at 127.0.0.1");
  Subprocess first(machine(0, 3, 6) + rank);
  wait_until_it_says(first, "waiting for machine 1 at");
  wait_until_it_says(last, "waiting for machine 1 at");
  EXPECT_EQ(first.out() + last.out(), "");
  EXPECT_THAT(run(machine(1, 3, 6) + rank).out, mentions("2/6 0/2 1/3", "3/6 1/2 1/3"));
  const std::string place = lines_of(first.wait().out).back();
  EXPECT_THAT(lines_of(last.wait().out),
              testing::UnorderedElementsAre("4/6 0/2 2/3", "5/6 1/2 2/3", place, place));
}

TEST_F(Machines, ADuplicateRankEndsThemAll) {
  const Command program = {"true"};
  expect_all_to_end({machine(0) + program, machine(0) + program}, 1, "both have --machine-rank 0");
  expect_all_to_end(
      {machine(0, 3, 3) + program, machine(1, 3, 3) + program, machine(1, 3, 3) + program}, 1,
      "both have --machine-rank 1");
}

TEST_F(Machines, SoDoSettingsThatDisagree) {
  expect_all_to_end({machine(0) + Command{"true"}, machine(1, 2, 6) + Command{"true"}}, 1,
                    "--num-processes is '4' on machine 0");
  expect_all_to_end(
      {machine(0) + Command{"true"}, machine(1) + Command{"--use-fsdp", "--", "true"}}, 1,
      "--use-fsdp is 'false' on machine 0");
}

TEST_F(Machines, AMissingOneIsNamed) {
  const Command brief = {"--timeout", "2", "true"};
  expect_all_to_end({machine(0, 3, 3) + brief, machine(2, 3, 3) + brief}, 1,
                    "machine 1 did not arrive");
  expect_all_to_end({machine(1) + brief}, 1, "machine 0 did not answer");
}

TEST_F(Machines, AFailureOnEitherEndsBothWithOneReport) {
  for (const std::string rank : {"0", "3"}) {
    const Command program = shell("[ $RANK = " + rank + " ] || exec sleep 500; echo dying; exit 7");
    expect_all_to_end({machine(0) + program, machine(1) + program}, 7,
                      "first failure: rank " + rank);
  }
  expect_all_to_end({named(0) + shell("sleep 500"), named(1) + Command{"./absent"}}, 127,
                    "cannot start './absent'");
}

TEST_F(Machines, OneThatHasFinishedWaitsForTheOthersVerdict) {
  expect_all_to_end({named(0) + Command{"true"}, named(1) + shell("sleep 0.5; exit 7")}, 7,
                    "code 7");
}

TEST_F(Machines, RestartTogether) {
  const Command program =
      Command{"--max-restarts", "1"} +
      shell("[ $TORCHELASTIC_RESTART_COUNT = 1 ] && exit; [ $RANK = 2 ] && exit 7; sleep 500");
  expect_all_to_end({machine(0) + program, machine(1) + program}, 0, "restart 1 of 1");
}

TEST_F(Machines, ASignalToEitherLauncherEndsAllRanks) {
  for (const auto& [target, signal] :
       {std::pair(0U, SIGTERM), {1, SIGTERM}, {0, SIGKILL}, {1, SIGKILL}}) {
    std::deque<Subprocess> jobs;
    for (const int rank : {0, 1}) jobs.emplace_back(machine(rank) + shell(kWithChild));
    const std::vector<pid_t> here = wait_for_pids(jobs[target], 4);
    const std::vector<pid_t> there = wait_for_pids(jobs[1 - target], 4);
    ::kill(jobs[target].pid(), signal);
    const Outcome other = jobs[1 - target].wait();
    EXPECT_EQ(other.status, signal == SIGTERM ? 128 + SIGTERM : 1);
    EXPECT_THAT(other.err, mentions(signal == SIGTERM ? "stopped by SIGTERM"
                                                      : "lost machine " + std::to_string(target)));
    EXPECT_TRUE(all_end(here) && all_end(there));
  }
}

TEST_F(Machines, OneThatIsPushedOutBeforeItsProofComesAgain) {
  Subprocess second(machine(1) + Command{"true"});
  {
    const Descriptor listener = address.listen();
    Address peer;
    ASSERT_TRUE(Address::accept(listener, peer));
  }
  EXPECT_EQ(run(machine(0) + Command{"true"}).status, 0);
  EXPECT_EQ(second.wait().status, 0);
}

TEST_F(Machines, NeitherStrayConnectionsNorOtherJobsDisturbAJob) {
  const TempDir folder;
  const Command program =
      shell(R"(echo up; until [ -e "$0" ]; do sleep 0.02; done)") + Command{folder / "done"};
  std::vector<Descriptor> strays;
  const auto disturb = [&] {
    // Silent, foreign, cut short at each stage, wrong, too long, and more than the coordinator
    // keeps.
    const std::string mark = "muster/2";
    Command texts = {"GET / HTTP/1.1\r\n\r\n", mark, mark + std::string(40, 'x'),
                     mark + std::string(64, 'x'), mark + std::string(1 << 19, '\x91')};
    texts.resize(200);
    for (const std::string& text : texts) {
      ASSERT_TRUE(strays.emplace_back(address.try_connect(Seconds(5))));
      ::send(strays.back().get(), text.data(), text.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
    }
    for (const Command& other : {machine(0) + shell("another"), machine(1) + shell("another"),
                                 machine(1) + Command{"--rdzv-id", "other"} + program}) {
      const Outcome job = run(other);
      EXPECT_EQ(job.status, 1);
      EXPECT_THAT(job.err, mentions("in use by another job"));
    }
  };
  Subprocess first(machine(0) + program);
  wait_until_it_says(first, "waiting");
  disturb();
  Subprocess second(machine(1) + program);
  ASSERT_TRUE(eventually([&] { return !second.out().empty(); }));
  disturb();
  EXPECT_THAT(run(machine(1) + program).err, mentions("another job", "duplicate"));
  write_file(folder / "done", "");
  EXPECT_EQ(first.wait().status, 0);
  EXPECT_EQ(second.wait().status, 0);
}

}  // namespace
}  // namespace muster::test
