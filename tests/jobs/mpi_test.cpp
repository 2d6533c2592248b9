// Muster beside a program's own use of MPI, and under plain mpirun.

#include <sched.h>

#include "tests/support/matchers.h"
#include "tests/support/subprocess.h"

namespace muster::test {
namespace {

class WithMpi : public testing::Test {
 protected:
  void SetUp() override {
    if (cpu_backends().back() != "mpi") GTEST_SKIP() << "this build has no MPI";
  }

  static Outcome host(const Command& arguments, const std::string& timeout = "60") {
    return run(launch(2) + Command{"--backend", "mpi", "--timeout", timeout, program("mpi-host")} +
               arguments);
  }
};

TEST_F(WithMpi, MusterAsksForNoMoreThanSerializedAndKeepsToTheLevelOfItsHost) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"none", "serialized sum 3 behind\n"},
      {"single", "single sum 3 in line\n"},
      {"funneled", "funneled sum 3 in line\n"},
      {"serialized", "serialized sum 3 in line\n"},
      {"multiple", "multiple sum 3 behind\n"}};
  for (const auto& [level, line] : cases) {
    const Outcome job = host({level});
    EXPECT_EQ(job.status, 0) << job.err;
    EXPECT_EQ(job.out, line + line);
  }
}

TEST_F(WithMpi, AnotherThreadNeedsSerialized) {
  EXPECT_THAT(host({"serialized", "other-thread"}).out, mentions("sum 3"));
  EXPECT_THAT(host({"funneled", "other-thread"}).err, mentions("for one thread", "SERIALIZED"));
}

TEST_F(WithMpi, ReceivesAreCancelledBeforeAnError) {
  const Outcome job = host({"serialized", "stalls"}, "4");
  EXPECT_EQ(job.status, 0) << job.err;
  EXPECT_THAT(job.out, mentions("cancelled 1 before: rank 0 waited 4 s for rank 1"));
}

TEST_F(WithMpi, ARankMayWorkOnForLongerThanTheOthersWaitAtTheirEnd) {
  const Outcome job = host({"none", "lingers"}, "4");
  EXPECT_EQ(job.status, 0) << job.err;
}

TEST_F(WithMpi, AJobThatMpirunCannotShutDownEndsAndSaysSo) {
  const Outcome job = host({"none", "stops-mpirun"}, "4");
  EXPECT_EQ(job.status, 1);
  EXPECT_THAT(job.err, mentions("mpirun", "suspended"));
  EXPECT_EQ(occurrences(job.out, "sum 3"), 2U);
}

TEST_F(WithMpi, ARankThatPlainMpirunHasBoundToFewCoresSaysSo) {
  cpu_set_t allowed;
  ASSERT_EQ(::sched_getaffinity(0, sizeof allowed, &allowed), 0);
  if (CPU_COUNT(&allowed) < 2) GTEST_SKIP() << "there is one processor";
  const Command alone = {"env", "OMPI_COMM_WORLD_SIZE=1"};
  const Command bound = {"taskset", "-c", std::to_string(::sched_getcpu())};
  const Command rank = {program("rank-tests"), "scenario", "trains"};
  EXPECT_THAT(run(alone + bound + rank).err, mentions("only 1 of", "--bind-to none"));
  EXPECT_THAT(run(bound + rank).err, testing::Not(mentions("--bind-to")));
}

}  // namespace
}  // namespace muster::test
