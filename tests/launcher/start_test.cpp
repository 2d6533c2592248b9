#include <sys/socket.h>

#include "base/network.h"
#include "base/settings.h"
#include "base/table.h"
#include "launcher/platform/cores.h"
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

TEST(Launch, TurnsOffTheHooksOfUcxOnOneMachineUnlessTheyAreAskedFor) {
  const Command show = launch(1) + shell("echo $UCX_MEM_EVENTS");
  EXPECT_EQ(run(Command{"env", "-u", "UCX_MEM_EVENTS"} + show).out, "no\n");
  EXPECT_EQ(run(Command{"env", "UCX_MEM_EVENTS=yes"} + show).out, "yes\n");
}

TEST(Launch, PinsRanksToTheirShareOfTheCoresIfAsked) {
  const auto cpus = [](int ranks, const Command& flags) {
    return lines_of(
        run(launch(ranks) + flags + Command{"grep", "Cpus_allowed_list", "/proc/self/status"}).out);
  };
  const std::string all = cpus(1, {}).at(0);
  EXPECT_THAT(cpus(2, {}), ElementsAre(all, all));
  EXPECT_THAT(cpus(1, {"--enable-cpu-affinity"}), ElementsAre(all));
  const std::vector<std::string> shares = cpus(2, {"--enable-cpu-affinity"});
  EXPECT_EQ(shares.at(0) != shares.at(1),
            launcher::share_of_cpus(0, 2) != launcher::share_of_cpus(0, 1));
}

TEST(Launch, CutsTheCoresAlongSockets) {
  ::setenv("HWLOC_SYNTHETIC", "package:2 core:3 pu:2", /*overwrite=*/1);
  EXPECT_THAT(launcher::share_of_cpus(1, 2), ElementsAre(6, 7, 8, 9, 10, 11));
  EXPECT_THAT(launcher::share_of_cpus(1, 6), ElementsAre(2, 3));
  EXPECT_EQ(launcher::share_of_cpus(0, 12), launcher::share_of_cpus(1, 12));
  for (int rank = 0; rank < 4; ++rank) {
    const std::vector<int> cpus = launcher::share_of_cpus(rank, 4);
    EXPECT_EQ(cpus.front() / 6, rank / 2);
    EXPECT_EQ(cpus.back() / 6, rank / 2);
  }
  ::unsetenv("HWLOC_SYNTHETIC");
}

TEST(Launch, StartsARankForEachChosenGpuIfItMayBeUsed) {
  const auto launch_among = [](const std::string& mask) {
    return run(Command{"env", "CUDA_VISIBLE_DEVICES=" + mask, program("muster"), "launch",
                       "--gpu-ids", "3, 1"} +
               shell("echo $LOCAL_RANK $CUDA_VISIBLE_DEVICES"));
  };
  EXPECT_THAT(lines_of(launch_among("1,2,3").out), UnorderedElementsAre("0 3,1", "1 3,1"));
  EXPECT_THAT(launch_among("1,13").err, mentions("names GPU 3", "only '1,13'"));
  EXPECT_THAT(launch_among("1, -1, 3,").err, mentions("names GPU 3", "only '1'"));
}

TEST(Launch, AnSrunFromAnInteractiveShellIsStillAStep) {
  const Outcome dry =
      run({"setsid", "--wait", "env", "SLURM_PTY_PORT=1", "SLURM_STEP_NUM_TASKS=2",
           "SLURM_STEP_NODELIST=localhost", "SLURM_STEP_TASKS_PER_NODE=2", "SLURM_PROCID=1",
           program("muster"), "launch", "--cpu", "--dry-run", "true"});
  EXPECT_THAT(dry.out, mentions("WORLD_SIZE=2", "RANK=1"));
}

TEST(Launch, TakesTrueOrFalseAfterASwitchAsItsValue) {
  for (const std::string value : {"true", "false"}) {
    EXPECT_EQ(run(launch(1) + Command{"--use-fsdp", value} + shell("echo $MUSTER_USE_FSDP")).out,
              value + "\n");
  }
  EXPECT_EQ(run(launch(1) + Command{"--use-fsdp", "false"}).status, 1);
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
  EXPECT_EQ(::listen(Address::resolve(kLoopback, std::stoi(first.out())).bind().get(), 1), 0);
}

TEST(Launch, NamesAPortThatIsTaken) {
  const Descriptor server = Address::resolve(kLoopback, 0).bind();
  ASSERT_EQ(::listen(server.get(), 1), 0);
  const std::string port = std::to_string(Address::local_end(server).port());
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
      {{"--backend", "nccl"}, "--cpu was given too"},
      {{"--gpu-ids", "0"}, "no effect"},
      {{"--gpu-ids", "0,0"}, "different numbers"},
      {{"--num-machines", "2"}, "2 machines cannot share equally"},
      {{"--num-machines", "2", "--num-processes", "2"}, "--machine-rank"},
      {{"--machine-rank", "1"}, "from 0 to 0"},
      {{"--num-machines", "2", "--backend", "mpi"}, "--mpirun-hostfile"},
      {{"--mpirun-hostfile", "absent"}, "cannot read the hostfile absent"},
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

TEST(Launch, RefusesSettingsThatCannotReachAPythonProgram) {
  const TempDir folder;
  write_file(folder / "train", "#!/usr/bin/env python3\n");
  const Command dry = launch(2) + Command{"--dry-run"};
  for (const Command& flags : {Command{"--gradient-clipping", "1"},
                               {"--activation-checkpointing", "true"},
                               {"--gradient-reduce-dtype", "bf16"},
                               {"--ddp-bucket-cap-mb", "1"},
                               {"--use-fsdp", "true"}}) {
    for (const Command& python : {Command{"/opt/bin/python3.12", "train.py"},
                                  {"env", "A=1", "python", "-m", "train"},
                                  {folder / "train"}}) {
      const Outcome job = run(dry + flags + python);
      EXPECT_EQ(job.status, 2);
      EXPECT_THAT(job.err, mentions("Python program would train without " + flags.front()));
    }
    EXPECT_EQ(run(dry + flags + Command{"./train", "--data", "python"}).status, 0);
    EXPECT_EQ(run(dry + flags + Command{"./train", "--out=runs/python", "--data=a.py"}).status, 0);
  }
}

TEST(Settings, EachSurvivesTheTripThroughItsVariable) {
  const Settings changed{.num_processes = 3,
                         .cpu = true,
                         .gpu_ids = {"2", "0"},
                         .num_cpu_threads_per_process = 2,
                         .enable_cpu_affinity = true,
                         .cpu_allocator_cache = false,
                         .cpu_matmul = CpuMatmul::kOnednn,
                         .grace_period_seconds = 2.5,
                         .max_restarts = 4,
                         .log_dir = "my logs",
                         .num_machines = 3,
                         .machine_rank = 0,
                         .main_process_ip = "::1",
                         .main_process_port = 1234,
                         .rdzv_id = "run",
                         .mpirun_hostfile = "hosts",
                         .backend = Backend::kShm,
                         .timeout_seconds = 0.1,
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
