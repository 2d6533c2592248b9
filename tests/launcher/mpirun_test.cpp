// What can go wrong between the launcher, mpirun and the agents.

#include "launcher/coordinator/mpirun.h"

#include <csignal>

#include "tests/launcher/shell.h"

namespace muster::test {
namespace {

class ThroughMpirun : public testing::Test {
 protected:
  void SetUp() override {
    if (cpu_backends().back() != "mpi") GTEST_SKIP() << "this build has no MPI";
  }

  /// The rank prints the ids of itself, its agent and mpirun, and runs `then` once it is let go.
  Command waiting(const std::string& then, const std::string& timeout = "3") const {
    return launch(1) + Command{"--backend", "mpi", "--timeout", timeout} +
           shell(R"(echo $$; echo $PPID; cut -d' ' -f4 /proc/$PPID/stat; )"
                 R"(echo "${PMIX_SERVER_URI21##*:}" >"$0.port"; )"
                 R"(until [ -e "$0" ]; do sleep 0.02; done; )" +
                 then) +
           Command{folder / "go"};
  }
  void let_go() const { write_file(folder / "go", ""); }

  const TempDir folder;
};

TEST_F(ThroughMpirun, ASuspendedMpirunIsNamedAndItsOutputRecovered) {
  Subprocess job(waiting("echo last words"));
  const std::vector<pid_t> pids = wait_for_pids(job, 3);
  ::kill(pids.at(2), SIGSTOP);
  let_go();
  const Outcome outcome = job.wait();
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.err, mentions("mpirun", "has been suspended"));
  EXPECT_THAT(outcome.out, mentions("last words"));
  EXPECT_TRUE(all_end(pids));
}

TEST_F(ThroughMpirun, SoIsOneThatHoldsUpTheRanks) {
  Subprocess job(waiting("seq 300000"));
  const std::vector<pid_t> pids = wait_for_pids(job, 3);
  ::kill(pids.at(2), SIGSTOP);
  let_go();
  const Outcome outcome = job.wait();
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.err, mentions("mpirun", "suspended"));
  EXPECT_TRUE(all_end(pids));
}

TEST_F(ThroughMpirun, ASuspendedAgentIsNamed) {
  Subprocess job(waiting("true"));
  const std::vector<pid_t> pids = wait_for_pids(job, 3);
  ::kill(pids.at(1), SIGSTOP);
  let_go();
  const Outcome outcome = job.wait();
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.err, mentions("lost rank 0", "not answered for 3 s", "output may be lost"));
  EXPECT_TRUE(all_end(pids));
}

TEST_F(ThroughMpirun, AnIdleConnectionToItsPortLosesNoOutputInSilence) {
  Subprocess job(waiting("sleep 0.5; echo last words"));
  const std::vector<pid_t> pids = wait_for_pids(job, 3);
  ASSERT_TRUE(eventually([&] { return read_file(folder / "go.port").ends_with('\n'); }));
  const Descriptor idle =
      Address::resolve(kLoopback, std::stoi(read_file(folder / "go.port"))).try_connect(Seconds(5));
  ASSERT_TRUE(idle);
  let_go();
  const Outcome outcome = job.wait();
  // Whether it sticks depends on its version.
  if (outcome.status == 0) {
    EXPECT_THAT(outcome.out, mentions("last words"));
  } else {
    EXPECT_THAT(outcome.err, mentions("mpirun was stuck for 3 s", "output may be lost"));
  }
  EXPECT_TRUE(all_end(pids));
}

TEST_F(ThroughMpirun, NothingOutlivesAKilledLauncherThoughItIsSuspended) {
  Subprocess job(waiting("true", "500"));
  const std::vector<pid_t> pids = wait_for_pids(job, 3);
  for (const pid_t pid : pids) ::kill(pid, SIGSTOP);
  ::kill(job.pid(), SIGKILL);
  EXPECT_TRUE(all_end(pids));
}

TEST_F(ThroughMpirun, SuspendingTheWholeJobDoesNotCount) {
  Subprocess job(waiting("true", "2"));
  wait_for_pids(job, 3);
  ::kill(job.pid(), SIGTSTP);
  ::sleep(4);
  ::kill(job.pid(), SIGCONT);
  let_go();
  const Outcome outcome = job.wait();
  EXPECT_EQ(outcome.status, 0) << outcome.err;
}

TEST_F(ThroughMpirun, UsersPortsAndDottedNamesReachSshWhole) {
  // It stands in for ssh, and runs the command here. mpirun cannot take a space in its path.
  const std::string ssh = std::filesystem::current_path() / ("ssh-" + std::to_string(::getpid()));
  write_file(ssh, R"sh(#!/bin/sh
while [ $# -gt 1 ]; do
  case $1 in -p) port=$2; shift ;; -*) ;; *) [ -n "$host" ] && break; host=$1 ;; esac
  shift
done
export PLACE=$host:$port TMPDIR=$(mktemp -d)
sh -c "$*"
)sh");
  std::filesystem::permissions(ssh, std::filesystem::perms::owner_all);
  const auto places = [&](const std::string& hosts) {
    write_file(folder / "hosts", hosts);
    const Outcome job = run(
        Command{"env", "PRTE_MCA_plm_ssh_agent=" + ssh, "OMPI_MCA_plm_rsh_agent=" + ssh} +
        launch(3) + Command{"--mpirun-hostfile", folder / "hosts", "--main-process-ip", kLoopback} +
        shell("echo $PLACE $RANK $LOCAL_RANK/$LOCAL_WORLD_SIZE"));
    EXPECT_EQ(job.status, 0) << job.err;
    return lines_of(job.out);
  };
  EXPECT_THAT(places("me@127.0.0.8 slots=2\n127.0.0.9 username=you port=2222\n"),
              testing::UnorderedElementsAre("me@127.0.0.8: 0 0/2", "me@127.0.0.8: 1 1/2",
                                            "you@127.0.0.9:2222 2 0/1"));
  EXPECT_THAT(places("w.a.localhost:2\nw.b.localhost:1\n"),
              testing::UnorderedElementsAre("w.a.localhost: 0 0/2", "w.a.localhost: 1 1/2",
                                            "w.b.localhost: 2 0/1"));
  std::filesystem::remove(ssh);
}

TEST(Placement, ThatIsNotThePlansIsAFault) {
  const launcher::Plan plan{.settings = {.num_processes = 3}, .hosts = {{"me@a", 2}, {"b", 1}}};
  const auto report = [&](std::vector<launcher::Hello> agents) {
    launcher::RunResult run_result;
    launcher::check_placement(plan, {&agents.at(0), &agents.at(1), &agents.at(2)}, run_result);
    return run_result.conclusion().report;
  };
  const auto at = [](const std::string& host, int local_rank) {
    return launcher::Hello{.host = host, .local_rank = local_rank};
  };
  EXPECT_EQ(report({at("x", 0), at("x", 1), at("y", 0)}), "");
  EXPECT_EQ(report({at("y", 0), at("x", 0), at("x", 1)}), "");
  EXPECT_THAT(report({at("y", 0), at("y", 1), at("y", 2)}),
              mentions("as 3 on y, but the plan is 2 on a, 1 on b"));
  EXPECT_THAT(report({at("x", 0), at("y", 0), at("x", 1)}), mentions("1 on x, 1 on y, 1 on x"));
}

}  // namespace
}  // namespace muster::test
