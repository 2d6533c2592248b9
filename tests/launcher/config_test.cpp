#include "tests/launcher/config.h"

#include <fmt/format.h>

#include "base/table.h"

namespace muster::test {
namespace {

using nlohmann::json;

class Config : public AtHome {};

TEST_F(Config, HasDefaultsWithoutAFile) {
  const Outcome shown = run(muster({"config", "show", "--json"}));
  EXPECT_EQ(shown.err, "");
  expect_settings(shown, {{"strategy", "single"},
                          {"sharding", "no_shard"},
                          {"num_processes", 1},
                          {"num_machines", 1},
                          {"machine_rank", 0},
                          {"mixed_precision", "no"},
                          {"offload_params", false},
                          {"wrap_classes", json::array()}});
}

TEST_F(Config, FlagsBeatVariablesWhichBeatTheFileAndEachValueShowsItsSource) {
  write_file(own_file, "max_restarts = 1\ngrace_period = 1\ntimeout = 1\n");
  const Command variables = {"MUSTER_GRACE_PERIOD=2", "MUSTER_TIMEOUT=2"};
  const Outcome job = run(muster(Command{"launch", "--cpu", "--timeout=3"} +
                                     shell("echo $MUSTER_MAX_RESTARTS $MUSTER_GRACE_PERIOD "
                                           "$MUSTER_TIMEOUT $MUSTER_DDP_BUCKET_CAP_MB"),
                                 variables));
  EXPECT_EQ(job.out, "1 2 3 25\n");
  EXPECT_THAT(job.err, mentions(own_file));
  EXPECT_THAT(lines_of(run(muster({"config", "show", "--timeout", "3"}, variables)).out),
              testing::IsSupersetOf({testing::ContainsRegex("max_restarts +1 +file.*line 1"),
                                     testing::ContainsRegex("grace_period +2 +.*MUSTER_GRACE"),
                                     testing::ContainsRegex("timeout +3 +flag --timeout"),
                                     testing::ContainsRegex("backend +auto +default")}));
}

TEST_F(Config, FindsTheFileByFlagVariableOrXdgFolder) {
  write_file(own_file, "max_restarts = 1\n");
  file_with("xdg/muster/config.toml", "max_restarts = 2\n");
  file_with("three", "max_restarts = 3\n");
  const auto restarts = [&](const Command& flags, const Command& variables) {
    return settings_in(run(muster(Command{"config", "show", "--json"} + flags, variables)))
        .at("max_restarts");
  };
  EXPECT_EQ(restarts({}, {"XDG_CONFIG_HOME=" + home / "xdg"}), 2);
  EXPECT_EQ(restarts({}, {"MUSTER_CONFIG_FILE=~/three"}), 3);
  EXPECT_EQ(restarts({"--config_file=~/three"}, {"MUSTER_CONFIG_FILE=absent"}), 3);
  EXPECT_EQ(restarts({"--config-file", "none"}, {}), 0);
  expect_refusal(show(home / "absent.toml"), "absent.toml", "No such file");
  EXPECT_THAT(show(file_with("blank.toml", "\n")).err, mentions("blank.toml is empty"));
  expect_refusal(show(home.path()), "directory");
  expect_refusal(run(muster({"launch", "--config-file=", "echo", "started"})), "is empty");
}

TEST_F(Config, DropsWhatAFlagMakesMoot) {
  const std::vector<std::tuple<std::string, Command, json>> cases = {
      {"gpu_ids = [0, 1]\nbackend = 'nccl'",
       {"--cpu"},
       {{"gpu_ids", json::array()}, {"backend", "auto"}}},
      {"cpu = true", {"--gpu-ids", "1"}, {{"cpu", false}}},
      {"use_fsdp = true\nfsdp_offload_params = true",
       {"--use-fsdp", "false"},
       {{"offload_params", false}}},
      {"use_fsdp = true\nfsdp_sharding_strategy = 4\nfsdp_shard_size = 2",
       {"--fsdp-sharding-strategy", "1"},
       {{"fsdp_shard_size", nullptr}}},
      {"use_fsdp = true\nfsdp_sharding_strategy = 4\nfsdp_shard_size = 4",
       {"--num-processes", "2"},
       {{"fsdp_shard_size", nullptr}}},
      {"use_fsdp = true\nfsdp_min_num_params = 9",
       {"--fsdp-auto-wrap-policy", "TRANSFORMER_BASED_WRAP"},
       {{"fsdp_min_num_params", nullptr}}},
      {"num_machines = 4\nmachine_rank = 3", {"--num-machines", "1"}, {{"machine_rank", 0}}},
      {"num_processes = 'many'", {"--num-processes", "2"}, {{"num_processes", 2}}}};
  for (const auto& [text, flags, expected] : cases) {
    SCOPED_TRACE(text);
    expect_settings(show(file_with("a.toml", text), flags), expected);
  }
}

TEST_F(Config, RefusesABadFileByKeyAndLine) {
  const std::vector<std::tuple<std::string, std::string, std::string>> cases = {
      {"\nnum_proceses = 2", "line 2", "nearest valid name is num_processes"},
      {"cpu = true\nnum_processes = 0", "line 2", "from 1"},
      {"num_processes = 2.5", "num_processes", "whole number"},
      {"fsdp_min_num_params = '2.000'", "2.000", "whole number"},
      {"cpu = true\ngpu_ids = [0]", "gpu_ids (", "cpu ("},
      {"fsdp_offload_params = true", "fsdp_offload_params", "without --use-fsdp"},
      {"num_machines = 2\nmachine_rank = 2", "machine_rank (", "num_machines ("},
      {"num_machines = 2\nnum_processes = 3", "num_processes (", "num_machines ("},
      {"use_fsdp = true\nfsdp_ignored_modules = '(head'", "line 2", "regular expression"},
      {"cpu = true\nCPU = false", "CPU", "the same setting"},
      {"[fsdp]\noffload = true", "fsdp", "table"},
      {"log_dir = ['a', 'b']", "log_dir", "list"},
      {R"(log_dir = "a\u0000b")", "log_dir", "NUL"},
      {"\ncpu = True", "line 2", "lower case"},
      {"a_new_key = 1\nformat_version = 2", "format_version", "newer Muster"}};
  for (const auto& [text, place, cause] : cases) {
    expect_refusal(show(file_with("a.toml", text)), "a.toml", place, cause);
  }
}

TEST_F(Config, ReadsFilesAsPeopleSaveThem) {
  const json clean =
      settings_in(show(file_with("a.toml",
                                 "num_processes = 4\nuse_fsdp = true\nmixed_precision = 'bf16'\n"
                                 "log_dir = '" +
                                     home / "logs" + "'\n")));
  const std::vector<std::pair<std::string, std::string>> files = {
      {"b.TOML",
       "\xEF\xBB\xBF# mine\r\nNum-Processes = \"4\"  \r\nuse_fsdp = 'Yes' # why not\r\n"
       "mixed_precision = ' BF16 '\r\nlog_dir = '~/logs'"},
      {"no-ending",
       "# a: b\nnum_processes=4.0\nuse_fsdp=1\nmixed_precision='bf16'\nlog_dir='~/logs'"},
      {"c.yml",
       "\xEF\xBB\xBF---\r\nDistributed_Type: fsdp  \r\nNUM_PROCESSES: '4' # all\r\n"
       "mixed_precision: \"Bf16\"\r\nlog_dir: ~/logs\r\n...\r\n"},
      {"old-mac",
       "distributed_type: FSDP\rnum_processes: +4\rmixed_precision: bf16\rlog_dir: ~/logs"},
      {"json.yaml",
       "{\n\t\"distributed_type\":\"FSDP\",\n\t\"num_processes\":4,\n"
       "\t\"mixed_precision\": \"bf16\", \"log_dir\": \"~\\/logs\"\n}"},
      {"json-with-no-ending",
       "// mine\r\n{\"distributed_type\": \"FSDP\", \"num_processes\": 4.0, \"tpu_env\": [],\r\n"
       "\"fsdp_config\": {}, \"mixed_precision\": \"bf16\", \"log_dir\": \"~/logs\"}"},
      {"merge.yaml",
       "<<: {distributed_type: FSDP, num_processes: 4}\nmixed_precision: bf16\nlog_dir: ~/logs"}};
  for (const auto& [name, text] : files) {
    const Outcome shown = show(file_with(name, text));
    EXPECT_EQ(settings_in(shown), clean) << name;
    EXPECT_EQ(shown.err, "");
  }
}

TEST_F(Config, RefusesWhatIsNoConfigFileQuicklyAndClearly) {
  std::string dotted;
  for (int i = 0; i < 100'000; ++i) dotted += "a.";
  std::string doubling = "a0: &a0 {x: 1, y: 1}\n";
  for (int i = 1; i < 14; ++i) {
    doubling += fmt::format("a{0}: &a{0} {{x: *a{1} , y: *a{1} }}\n", i, i - 1);
  }
  const std::vector<std::tuple<std::string, std::string, std::string>> cases = {
      {"a.toml", std::string(300'000, '#'), "larger than 256 KiB"},
      {"a.toml", "a = " + std::string(200'000, '['), "nested"},
      {"a.toml", dotted + "a = 1", "nested"},
      {"a.json", std::string(200'000, '['), "nested"},
      {"a.yaml", "a: &a {b: *a }", "nested"},
      {"a.yaml", doubling, "more than 2000"},
      {"a.yaml", std::string("\xFF\xFEz\0:\0", 6), "UTF-16"},
      {"a.yaml", "# nothing\n", "empty"},
      {"a.yaml", "fsdp_config:\n\ta: 1\n\tb: 2\n", "tab"},
      {"a.toml", "cpu\xC2\xA0= true", "no-break space"},
      {"a.toml", "log_dir = “logs”", "curly quote"},
      {"a.toml", "cpu = true\nénergie = 1", "line 2: not valid TOML: a curly quote"},
      {"a.toml", "cpu = 1я", "only ASCII"},
      {"a.toml", "[\ncpu = true", "not valid TOML"},
      {"a.toml", "log_dir = 'é' é", "only ASCII"},
      {"a.yaml", "```yaml\nuse_cpu: true\n```", "remove this line"},
      {"a.yaml", "cpu = true\n", ".toml"},
      {"a.yaml", "downcast_bf16: 'no\nnum_processes: 4\n", "never closed"},
      {"a.yaml", "use_cpu: true\n---\nuse_cpu: false\n", "more than one document"},
      {"a.json", "{\"" + std::string(200'000, 'a') + R"(": {"b": 1}})", "200000 characters"},
      {"a.json", "{\"" + std::string(200'000, 'a'), "missing closing quote"},
      {"a.json", "[{\"use_cpu\": true}]", "JSON object"},
      {"a.json", "use_cpu: true", "not valid JSON"},
      {"a.json", "{\"use_cpu\": true,\n\"num_processes\": 2", "line 2"}};
  for (const auto& [name, text, cause] : cases) {
    const auto start = std::chrono::steady_clock::now();
    const Outcome shown = show(file_with(name, text));
    expect_refusal(shown, name, cause);
    EXPECT_LT(shown.err.size(), 1000U);
    EXPECT_LT(std::chrono::steady_clock::now() - start, std::chrono::seconds(3));
  }
  expect_refusal(show("/dev/zero"), "larger than");
}

TEST_F(Config, DefaultSuitsTheMachineAndNeverReplacesAFileUnasked) {
  EXPECT_EQ(run(muster({"config", "default", "--mixed_precision", "bf16"})).status, 0);
  expect_settings(show(own_file), {{"cpu", true}, {"mixed_precision", "bf16"}});
  const std::string first = read_file(own_file);
  EXPECT_THAT(first,
              mentions("\nformat_version = 1\n", "# Run on the CPU", "\n# timeout = 1800\n"));
  expect_refusal(run(muster({"config", "default"})), own_file, "--force");
  EXPECT_EQ(read_file(own_file), first);
  EXPECT_EQ(run(muster({"config", "default", "--force"}, on_a_cluster())).status, 0);
  expect_settings(show(own_file), {{"cpu", false}, {"num_processes", 3}});
  expect_refusal(run(muster({"config", "default", "--config-file", home / "a.yaml"})), ".toml");
}

TEST_F(Config, SavingKeepsTextLinksAndPermissions) {
  namespace fs = std::filesystem;
  const std::string real = file_with("real.toml", "");
  fs::permissions(real, fs::perms::owner_read | fs::perms::owner_write);
  fs::create_symlink(real, home / "link.toml");
  const Command save = {"config", "default", "--force", "--config-file", home / "link.toml"};
  const std::string odd = "a\"b'\\n\n[x] # \xC3\xA9\x01 = 1";
  EXPECT_EQ(run(muster(save + Command{"--rdzv-id", odd, "--log-dir", "~/logs"})).status, 0);
  expect_settings(show(real), {{"rdzv_id", odd}});
  const std::string saved = read_file(real);
  EXPECT_THAT(saved, mentions("\"~/logs\""));
  EXPECT_EQ(fs::status(real).permissions(), fs::perms::owner_read | fs::perms::owner_write);
  expect_refusal(run(muster(save + Command{"--rdzv-id", "caf\xE9"})), "UTF-8");
  EXPECT_EQ(read_file(real), saved);
}

TEST_F(Config, ForcingKeepsCommentsAndAFileThatCannotBeRead) {
  const std::string source = file_with("a.yaml", "use_cpu: true\nnum_processes: 2\n");
  const Command import = {"config", "import", source, "--force"};
  write_file(own_file, "# mine\ntimeout = 5  # short\nnum_processes = 'many'  # to do\n");
  EXPECT_EQ(run(muster(import)).status, 0);
  EXPECT_THAT(read_file(own_file),
              testing::StartsWith("# mine\n# timeout = 5  # short\nnum_processes = 2  # to do\n"));
  expect_settings(show(own_file), {{"cpu", true}, {"timeout", 1800}});
  for (const char* ending : {".old", ".old2"}) {
    const std::string broken = fmt::format("# {}\ncpu = True\n", ending);
    write_file(own_file, broken);
    EXPECT_THAT(run(muster(import)).err, mentions(own_file + ending));
    EXPECT_EQ(read_file(own_file + ending), broken);
    expect_settings(show(own_file), {{"num_processes", 2}});
  }
}

TEST_F(Config, ASaveThatFailsLeavesTheOldFile) {
  write_file(own_file, "cpu = true\n");
  const Outcome saved = run(Command{"sh", "-c", "trap '' XFSZ; ulimit -f 2; exec \"$@\"", "sh"} +
                            muster({"config", "default", "--force"}));
  expect_refusal(saved, "cannot write", "too large");
  EXPECT_EQ(read_file(own_file), "cpu = true\n");
  const std::filesystem::directory_iterator files(home / ".config/muster");
  EXPECT_EQ(std::distance(files, {}), 1);
}

TEST_F(Config, NoMessageGrowsWithItsInput) {
  const Outcome shown = run(muster({"config", "show", "--" + std::string(100'000, 'x')}));
  expect_refusal(shown, "has no flag --xxx", "bytes left out", "the nearest is");
  EXPECT_LT(shown.err.size(), 4096U);
}

/// Flags that give this setting a value other than its default, with whatever else that needs.
Command flags_that_change(const Setting& setting) {
  const Command elastic = {"--num-machines=1:2", "--machine-rank=0", "--main-process-ip=node0"};
  const std::map<std::string, Command> needs = {
      {"rdzv_dir", elastic},
      {"heartbeat_timeout", elastic},
      {"machine_rank", {"--num-machines=3", "--num-processes=3", "--main-process-ip=node0"}},
      {"num_machines", {"--machine-rank=0", "--main-process-ip=node0"}},
      {"fsdp_shard_size", {"--fsdp-sharding-strategy=HYBRID_SHARD"}}};
  std::string value = "2";
  for (const Choice& choice : setting.codec.choices) {
    Settings tried;
    setting.assign(tried, choice.word, "");
    if (value == "2" && !setting.is_default(tried)) value = setting.print(tried);
  }
  if (setting.codec.type == Codec::Type::kPath) value = "a path";
  return Command{setting.flag() + "=" + value} +
         (setting.name.starts_with("fsdp_") ? Command{"--use-fsdp"} : Command{}) +
         (needs.contains(setting.name) ? needs.at(setting.name) : Command{});
}

// A dry run's script stands in for the launcher here, since some settings need other machines.
// `Launch.GivesRanksWhatItsDryRunSays` shows that the two agree.
TEST_F(Config, NoSettingIsLostBetweenFlagFileLauncherAndRank) {
  file_with("a path", "localhost\n");
  const Command in_home = {"--chdir=" + home.path().string()};
  for (const Setting& setting : setting_table()) {
    if (setting.name == "mpirun_hostfile" && cpu_backends().size() == 1) continue;
    SCOPED_TRACE(setting.name);
    const Command flags = flags_that_change(setting);
    const std::string source = file_with("empty.toml", "");
    ASSERT_EQ(run(muster(Command{"config", "import", source, "--force"} + flags)).status, 0);
    const Outcome dry = run(Command{"env"} + in_home +
                            muster({"launch", "--dry-run", "printenv", setting.variable()},
                                   {"CUDA_VISIBLE_DEVICES=2"}));
    ASSERT_EQ(dry.status, 0) << dry.err;
    std::string script;
    for (const std::string& line : lines_of(dry.out)) {
      if (line.find("mpirun-agent") == std::string::npos) script += line + "\n";
    }
    const std::string text = lines_of(run(shell(script)).out).at(0);
    EXPECT_EQ(setting.flag() + "=" + text, flags.front());
    ::setenv(setting.variable().c_str(), text.c_str(), 1);
    EXPECT_EQ(setting.print(settings_from_environment()), text);
    ::unsetenv(setting.variable().c_str());
    EXPECT_NE(text, setting.print({}));
  }
}

TEST_F(Config, EachExampleDescribesItsJob) {
  file_with("hostfile", "localhost slots=3\n");
  const Command srun = {"SLURM_JOB_ID=7",
                        "SLURM_STEP_ID=0",
                        "SLURM_STEP_NUM_TASKS=2",
                        "SLURM_NTASKS=2",
                        "SLURM_PROCID=1",
                        "SLURM_LOCALID=0",
                        "SLURM_NODEID=1",
                        "SLURM_STEP_TASKS_PER_NODE=1(x2)",
                        "SLURM_STEP_NODELIST=node[4-5]"};
  const std::map<std::string, std::tuple<Command, Command>> examples = {
      {"one-process", {{}, {"WORLD_SIZE=1\n"}}},
      {"ddp", {{"MUSTER_NUM_PROCESSES=2"}, {"WORLD_SIZE=2\n", "MUSTER_USE_FSDP=false"}}},
      {"fsdp", {{}, {"MUSTER_USE_FSDP=true", "MUSTER_ACTIVATION_CHECKPOINTING=true"}}},
      {"hybrid", {{}, {"WORLD_SIZE=4\n", "MUSTER_FSDP_SHARD_SIZE=2"}}},
      {"machines", {{"MUSTER_MACHINE_RANK=1"}, {" RANK=1 ", "MASTER_ADDR=node0"}}},
      {"mpi", {{}, {"localhost slots=3", " RANK=2 "}}},
      {"slurm", {srun, {" RANK=1 ", "MASTER_ADDR=node4"}}}};
  std::size_t files = 0;
  for (const auto& file : std::filesystem::directory_iterator(source_file("configs/launch"))) {
    ++files;
    if (file.path().stem() == "mpi" && cpu_backends().size() == 1) continue;
    const auto& [variables, parts] = examples.at(file.path().stem());
    const Outcome dry =
        run(muster({"launch", "--config-file", file.path(), "--dry-run", "true"}, variables));
    for (const std::string& part : parts) EXPECT_THAT(dry.out, mentions(part)) << dry.err;
  }
  EXPECT_EQ(files, examples.size());
}

}  // namespace
}  // namespace muster::test
