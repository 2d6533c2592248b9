#include <sys/socket.h>

#include "settings/port.h"
#include "settings/settings.h"
#include "tests/launcher/shell.h"

namespace muster::test {
namespace {

using testing::ElementsAre;
using testing::UnorderedElementsAre;

TEST(Launch, GivesEachRankTorchrunsVariables) {
  const Outcome job =
      run(launch(2) + shell("echo $RANK $LOCAL_RANK $ROLE_RANK $WORLD_SIZE $LOCAL_WORLD_SIZE "
                            "$GROUP_RANK $MASTER_ADDR $TORCHELASTIC_USE_AGENT_STORE"));
  EXPECT_EQ(job.status, 0);
  EXPECT_EQ(job.err, "");
  EXPECT_THAT(lines_of(job.out),
              UnorderedElementsAre("0 0 0 2 2 0 127.0.0.1 False", "1 1 1 2 2 0 127.0.0.1 False"));
}

TEST(Launch, PassesArgumentsUntouched) {
  const Command words = {"a b", "", "$HOME;*", "--num_processes", "--", "--help", "[x,y]", "'é'"};
  for (const Command& separator : {Command{}, Command{"--"}}) {
    EXPECT_EQ(lines_of(run(launch(1) + separator + Command{"printf", "%s\\n"} + words).out), words);
  }
}

TEST(Launch, AcceptsFlagsWithUnderscoresAndEqualsSigns) {
  const Outcome job =
      run(Command{program("muster"), "launch", "--num_processes=1", "--use_fsdp",
                  "--fsdp_transformer_layer_cls_to_wrap=My_Block, Head", "--fsdp_auto_wrap_policy",
                  "transformer_based_wrap"} +
          shell("echo $MUSTER_USE_FSDP $MUSTER_FSDP_TRANSFORMER_LAYER_CLS_TO_WRAP"));
  EXPECT_EQ(job.out, "true My_Block,Head\n");
}

TEST(Launch, AFlagBeatsTheEnvironmentWhichBeatsTheDefault) {
  const Command with_variables = {"env", "MUSTER_TIMEOUT=7", "MUSTER_NUM_PROCESSES=3"};
  EXPECT_EQ(run(with_variables + launch(1) + shell("echo $MUSTER_TIMEOUT $WORLD_SIZE")).out,
            "7 1\n");
}

TEST(Launch, SharesTheCores) {
  const auto threads = [](const Command& variables, const Command& flags) {
    const Outcome job = run(Command{"env", "-u", "OMP_NUM_THREADS"} + variables + flags +
                            shell("echo $OMP_NUM_THREADS"));
    return std::stoi(job.out);
  };
  const int cores = threads({}, launch(1));
  EXPECT_GE(cores, 1);
  EXPECT_LE(cores, ::sysconf(_SC_NPROCESSORS_ONLN));
  EXPECT_EQ(threads({}, launch(2)), std::max(1, cores / 2));
  EXPECT_EQ(threads({"taskset", "-c", std::to_string(::sched_getcpu())}, launch(1)), 1);
  EXPECT_EQ(threads({"OMP_NUM_THREADS=77"}, launch(2)), 77);
  EXPECT_EQ(
      threads({"OMP_NUM_THREADS=77"}, launch(2) + Command{"--num-cpu-threads-per-process", "5"}),
      5);
}

TEST(Launch, OnlyRankZeroReadsTheInput) {
  Subprocess job(launch(2) + shell("[ $RANK = 0 ] && sleep 0.2; echo $RANK:$(cat)"), "typed");
  EXPECT_THAT(lines_of(job.wait().out), UnorderedElementsAre("0:typed", "1:"));
}

TEST(Launch, JobsAtOnceGetPortsOfTheirOwnThatRankZeroCanServe) {
  const Command waiting = launch(1) + shell("echo $MASTER_PORT; exec sleep 50");
  const Subprocess first(waiting);
  const Subprocess second(waiting);
  ASSERT_TRUE(eventually([&] { return !first.out().empty() && !second.out().empty(); }));
  EXPECT_NE(first.out(), second.out());
  EXPECT_EQ(::listen(bind_loopback(std::stoi(first.out())).get(), 1), 0);
}

TEST(Launch, NamesAPortThatIsTaken) {
  const Descriptor server = bind_loopback(0);
  ASSERT_EQ(::listen(server.get(), 1), 0);
  const std::string port = std::to_string(bound_port(server));
  const Outcome job = run(launch(2) + Command{"--main-process-port", port, "true"});
  EXPECT_EQ(job.status, 2);
  EXPECT_THAT(job.err, mentions("port " + port, "in use"));
}

TEST(Launch, ExplainsOnceWhyAProgramCannotStart) {
  const TempDir folder;
  write_file(folder / "plain", "echo no shell may run this\n");
  write_file(folder / "no-interpreter", "echo no shell may run this\n");
  write_file(folder / "crlf", "#!/bin/sh\r\n");
  for (const char* name : {"no-interpreter", "crlf"}) {
    std::filesystem::permissions(folder / name, std::filesystem::perms::owner_all);
  }
  const std::vector<std::tuple<std::string, int, std::string>> cases = {
      {"muster-no-such-program", 127, "not on the PATH"},
      {folder / "absent", 127, "no such file"},
      {folder / "plain", 126, "not executable"},
      {folder / "no-interpreter", 126, "#! line"},
      {folder / "crlf", 126, "line endings"},
      {folder.path(), 126, "folder"}};
  for (const auto& [path, status, cause] : cases) {
    const Outcome job = run(launch(3) + Command{path});
    EXPECT_EQ(job.status, status) << path;
    EXPECT_THAT(lines_of(job.err), ElementsAre(mentions(path, cause)));
  }
}

TEST(Launch, RefusesBadSettingsBeforeStartingAnything) {
  const std::vector<std::pair<Command, std::string>> cases = {
      {{"--num-processes", "0"}, "--num-processes is '0'"},
      {{"--num-processes", "two"}, "whole number"},
      {{"--timeout", "nan"}, "--timeout is 'nan'"},
      {{"--backend", "gloo"}, "auto, shm"},
      {{"--no-such-flag"}, "--no-such-flag"},
      {{"--fsdp-min-num-params", "5"}, "without --use-fsdp"},
      {{"--use-fsdp", "--fsdp-auto-wrap-policy", "NO_WRAP", "--fsdp-min-num-params", "5"},
       "no effect"}};
  for (const auto& [flags, cause] : cases) {
    const Outcome job = run(launch(1) + flags + Command{"echo", "started"});
    EXPECT_EQ(job.status, 2);
    EXPECT_EQ(job.out, "");
    EXPECT_THAT(job.err, mentions(cause));
  }
  EXPECT_THAT(run(launch(1)).err, mentions("no program"));
}

TEST(Settings, EachSurvivesTheTripThroughItsVariable) {
  const Settings changed{.num_processes = 3,
                         .cpu = true,
                         .num_cpu_threads_per_process = 2,
                         .backend = Backend::kShm,
                         .main_process_port = 1234,
                         .timeout_seconds = 0.1,
                         .grace_period_seconds = 2.5,
                         .cpu_allocator_cache = false,
                         .ddp_bucket_cap_mib = 1e-5,
                         .use_fsdp = true,
                         .fsdp_wrap_policy = WrapPolicy::kByClass,
                         .fsdp_wrap_classes = {"A", "b::C"},
                         .fsdp_min_num_params = 0};
  for (const Setting& setting : setting_table()) {
    ::setenv(setting.variable().c_str(), setting.print(changed).c_str(), 1);
  }
  const Settings read = settings_from_environment();
  for (const Setting& setting : setting_table()) ::unsetenv(setting.variable().c_str());
  EXPECT_TRUE(read == changed);
}

}  // namespace
}  // namespace muster::test
