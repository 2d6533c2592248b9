#include "launcher/plan/plan.h"

#include <cstdlib>

#include "base/slurm.h"
#include "launcher/agent/environment.h"
#include "tests/launcher/shell.h"

namespace muster::test {
namespace {

using launcher::Host;
using Hosts = std::vector<Host>;

class Planning : public testing::Test {
 protected:
  launcher::Plan plan(const std::string& hostfile, Settings settings = {}) const {
    write_file(folder / "hosts", hostfile);
    settings.cpu = true;
    settings.mpirun_hostfile = folder / "hosts";
    return launcher::make_plan(settings, {"program"});
  }

  static launcher::Plan plan_under(const launcher::Variables& variables, Settings settings = {}) {
    for (const auto& [name, value] : variables) ::setenv(name.c_str(), value.c_str(), 1);
    settings.cpu = true;
    launcher::Plan made = launcher::make_plan(settings, {"program"});
    for (const auto& [name, value] : variables) ::unsetenv(name.c_str());
    return made;
  }

  const TempDir folder;
};

TEST_F(Planning, HostfilesInEachUsualFormAreAlike) {
  for (const char* text :
       {"a slots=2\nme@b.c slots=1\n", "# old\ra:2\rme@b.c", "a\nme@b.c\na\nidle slots=0\n",
        "\xEF\xBB\xBF# ours\r\n  a\tSlots = 2 max_slots=8 # big\r\n\r\nme@b.c \r\n"}) {
    EXPECT_EQ(plan(text).hosts, (Hosts{{"a", 2}, {"me@b.c", 1}})) << text;
    EXPECT_EQ(plan(text).ranks(), 3);
  }
}

TEST_F(Planning, HostfilesMeanWhatTheyDoInOpenMpi) {
  for (const char* text :
       {"a max_slots=4 slots=2 // big\nb.c username=me port=22\n",
        "a max-slots=2\nme@b.c port = 22",
        "/* old\nz */ a cpu=2 count_max=2\n// none\nb.c port=22 user-name=me /* # */\nx\n^x\n",
        "a max_slots=1 slots=2\nme@b.c port=22\n"}) {
    EXPECT_EQ(launcher::print_hostfile(plan(text).hosts), "a slots=2\nme@b.c slots=1 port=22\n")
        << text;
  }
  EXPECT_EQ(plan("me@fe80::1 slots=2\n::1\n10:3").hosts,
            (Hosts{{"me@fe80::1", 2}, {"::1", 1}, {"10", 3}}));
  EXPECT_EQ(plan("localhost:2\n127.0.0.1\n" + host_name()).hosts, (Hosts{{"localhost", 4}}));
  EXPECT_THAT([&] { plan("a slots=1 max_slots=2", {.num_processes = 3, .num_machines = 1}); },
              fails_with("a would get 3 ranks", "max_slots is 2"));
}

TEST_F(Planning, NoPartOfAHostfileIsPassedOver) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"localhost:2 slots=3", "slots twice"},
      {"a slots=2 slots=3", "slots twice"},
      {"a slots=65537", "from 0 to 65536"},
      {"a:99999999999", "from 0 to 65536"},
      {"a:40000\na:40000", "add up to more than 65536"},
      {"a:40000\nb:40000", "80000 slots"},
      {"a slots=4 max_slots=2", "from 4 to"},
      {"a port=0", "from 1 to 65535"},
      {"a 4", "expected NAME"},
      {"a gpus=4", "'gpus' is none of"},
      {"me@a username=you", "user twice"},
      {"first.last@a", "~/.ssh/config"},
      {"a port=1\na port=2", "another user or port"},
      {"me@a\nyou@a", "another user or port"},
      {"a\n/* b", "no */"}};
  for (const auto& bad : cases) EXPECT_THAT([&] { plan(bad.first); }, fails_with(bad.second));
}

TEST_F(Planning, ABadHostfileIsNamedWithItsLine) {
  EXPECT_THAT([&] { plan("a\nb slots=two\n"); }, fails_with("hosts, line 2", "'b slots=two'"));
  EXPECT_THAT([&] { plan("-oOption\n"); }, fails_with("line 1"));
  EXPECT_THAT([&] { plan(std::string("\xFF\xFEz\0\n\0", 6)); }, fails_with("UTF-16"));
  EXPECT_THAT([&] { plan("# none\n"); }, fails_with("names no machine"));
  EXPECT_THAT([&] { launcher::read_hostfile(folder.path()); }, fails_with("directory"));
}

TEST_F(Planning, RanksFillTheSlotsOrAreSharedEqually) {
  EXPECT_EQ(plan("a:4\nb:4\nc:4", {.num_processes = 5}).hosts, (Hosts{{"a", 4}, {"b", 1}}));
  EXPECT_EQ(plan("a:4\nb:4\nc:4", {.num_processes = 4, .num_machines = 2}).hosts,
            (Hosts{{"a", 2}, {"b", 2}}));
  EXPECT_EQ(plan("a\nb", {.num_processes = 6}).hosts, (Hosts{{"a", 3}, {"b", 3}}));
  EXPECT_THAT([&] { plan("a\nb", {.num_processes = 3}); }, fails_with("cannot share equally"));
  EXPECT_THAT([&] { plan("a:1", {.num_processes = 2}); }, fails_with("only 1 slots"));
  EXPECT_THAT([&] { plan("a", {.num_machines = 2}); }, fails_with("has only 1"));
}

TEST_F(Planning, SlurmsListsExpand) {
  EXPECT_THAT(slurm::expand_hosts("gpu[08-10,3]x,login,r[1-2]n[1-2]"),
              testing::ElementsAre("gpu08x", "gpu09x", "gpu10x", "gpu3x", "login", "r1n1", "r1n2",
                                   "r2n1", "r2n2"));
  EXPECT_THAT(slurm::expand_counts("2(x3),10"), testing::ElementsAre(2, 2, 2, 10));
  EXPECT_THAT([] { slurm::expand_hosts("a[x]"); }, fails_with("'x'"));
}

TEST_F(Planning, UnderSrunEachTaskIsAMachineUnlessFlagsSayOtherwise) {
  const launcher::Variables step = {{"SLURM_JOB_ID", "7"},
                                    {"SLURM_STEP_ID", "0"},
                                    {"SLURM_STEP_NUM_TASKS", "3"},
                                    {"SLURM_STEP_NODELIST", "n[09-11]"},
                                    {"SLURM_STEP_TASKS_PER_NODE", "1(x3)"},
                                    {"SLURM_PROCID", "2"},
                                    {"SLURM_NODEID", "2"}};
  const launcher::Plan made = plan_under(step);
  EXPECT_EQ(std::tuple(made.ranks(), made.machines(), made.machine()), std::tuple(3, 3, 2));
  EXPECT_EQ(made.settings.main_process_ip, "n09");
  EXPECT_EQ(made.settings.rdzv_id, "slurm-7.0");
  EXPECT_EQ(plan_under(step, {.main_process_ip = "fast"}).settings.main_process_ip, "fast");
  EXPECT_EQ(plan_under(step, {.num_machines = 1}).machine(), 0);
}

TEST_F(Planning, InABatchScriptTheAllocationGivesTheRanks) {
  launcher::Variables job = {
      {"SLURM_JOB_NODELIST", "n1"}, {"SLURM_TASKS_PER_NODE", "4"}, {"SLURM_NTASKS", "4"}};
  EXPECT_EQ(plan_under(job).ranks(), 4);
  job["SLURM_JOB_NODELIST"] = "n[1-2]";
  job["SLURM_TASKS_PER_NODE"] = "3,1";
  EXPECT_EQ(plan_under(job, {.backend = Backend::kMpi}).hosts, (Hosts{{"n1", 3}, {"n2", 1}}));
}

}  // namespace
}  // namespace muster::test
