#include <fcntl.h>
#include <sys/ioctl.h>
#include <termios.h>

#include <csignal>

#include "base/descriptor.h"
#include "base/table.h"
#include "tests/launcher/config.h"

namespace muster::test {
namespace {

/// A command on a pseudo-terminal of its own.
class Screen {
 public:
  explicit Screen(const Command& command)
      : master_(::posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC | O_NONBLOCK)) {
    EXPECT_EQ(::unlockpt(master_.get()), 0);
    const std::string name = ::ptsname(master_.get());
    device_ = Descriptor(::open(name.c_str(), O_RDWR | O_NOCTTY | O_CLOEXEC));
    found_modes_ = modes();
    process_.emplace(Command{"setsid", "sh", "-c", R"(exec "$@" <>"$0" >&0 2>&0)", name} + command);
  }

  /// Waits for the question, then types.
  void answer(const std::string& question, const std::string& keys) {
    ASSERT_TRUE(eventually([&] { return shown().find(question, seen_) != std::string::npos; }))
        << question << " is not in:\n"
        << shown();
    seen_ = shown_.find(question, seen_);
    ASSERT_EQ(::write(master_.get(), keys.data(), keys.size()), std::ssize(keys));
  }

  const std::string& shown() {
    std::array<char, 4096> buffer{};
    for (ssize_t count = 0; (count = ::read(master_.get(), buffer.data(), buffer.size())) > 0;) {
      shown_.append(buffer.data(), static_cast<std::size_t>(count));
    }
    return shown_;
  }

  pid_t pid() const { return process_->pid(); }

  int status() {
    EXPECT_TRUE(eventually([&] { return !shown().empty() && !is_running(pid()); }));
    return process_->wait().status;
  }

  bool is_restored() {
    return modes() == found_modes_ && shown().rfind("\x1b[?25h") > shown().rfind("\x1b[?25l");
  }

 private:
  tcflag_t modes() const {
    termios state{};
    EXPECT_EQ(::tcgetattr(device_.get(), &state), 0);
    return state.c_lflag;
  }

  Descriptor master_;
  Descriptor device_;
  tcflag_t found_modes_ = 0;
  std::optional<Subprocess> process_;
  std::string shown_;
  std::size_t seen_ = 0;
};

class Wizard : public AtHome {
 protected:
  /// Takes the proposals once the answers run out.
  Outcome converse(const std::string& answers, const Command& variables) const {
    return Subprocess(muster({"config"}, variables), answers + std::string(30, '\n')).wait();
  }

  const Command cluster = on_a_cluster();
  const std::string up = "\x1b[A";
  const std::string down = "\x1b[B";
};

TEST_F(Wizard, TakesArrowKeysDigitsLettersAndCorrectionsOnATerminal) {
  Screen screen(muster({"config"}, cluster));
  screen.answer("CPUs only?", down + "\r");
  screen.answer("Where do the ranks run?", "\r");
  screen.answer("How many ranks", "many\r");
  screen.answer("whole number",
                "9\x15"
                "3\x7f" +
                    up + "4\r");
  screen.answer("Shard the model", "y\r");
  screen.answer("Which sharding strategy?", up + up + up + "\x1bOB\r");
  screen.answer("in a group", "3\r");
  screen.answer("must divide the 4 ranks", "\r");
  screen.answer("cut into", "2\r");
  screen.answer("Which classes", "A, B\r");
  screen.answer("mixed precision", "bf16\r");
  screen.answer("one optimizer step", "\r\r\r\r");
  screen.answer("Summary", "\r");
  EXPECT_EQ(screen.status(), 0);
  EXPECT_TRUE(screen.is_restored());
  EXPECT_THAT(screen.shown(), mentions("3 x Big GPU (80.00 GiB)", "least memory", "\x1b[36m"));
  EXPECT_THAT(screen.shown(), testing::Not(testing::ContainsRegex("Which GPUs|CPU's memory")));
  expect_settings(show(own_file), {{"cpu", true},
                                   {"num_processes", 4},
                                   {"sharding", "hybrid_shard"},
                                   {"fsdp_shard_size", 2},
                                   {"wrap_classes", nlohmann::json::array({"A", "B"})},
                                   {"mixed_precision", "bf16"}});
}

TEST_F(Wizard, AMenuAsksAgainAfterAWordThatItLacks) {
  write_file(own_file, "cpu = true\nnum_processes = 1\nmixed_precision = 'bf16'\n");
  Screen screen(muster({"config"}, cluster));
  screen.answer("CPUs only?", "\r\r\r");
  screen.answer("mixed precision", "fp32\r");
  screen.answer("'fp32' is not on the list", "no\r");
  screen.answer("one optimizer step", "\r\r\r");
  screen.answer("Summary", "\r");
  EXPECT_EQ(screen.status(), 0);
  expect_settings(show(own_file), {{"mixed_precision", "no"}});
}

TEST_F(Wizard, WhatAFileLeavesToTheLaunchStaysOpen) {
  for (const auto& [text, answers] :
       {std::pair{"cpu = true", ""}, std::pair{"cpu = true\nnum_processes = 2", "\n\nauto\n"}}) {
    write_file(own_file, text);
    EXPECT_EQ(converse(answers, cluster).status, 0);
    EXPECT_THAT(read_file(own_file), mentions("\n# num_processes"));
  }
}

TEST_F(Wizard, ChangesOnlyTheValuesOfAFileWithComments) {
  write_file(own_file, R"(# Für Zoë
  "CPU"='yes'#é
num_processes = 4_0   # é, all
rdzv_id = "é # 1"  # ours
use_fsdp = true
fsdp_auto_wrap_policy = """TRANSFORMER_BASED_WRAP"""
fsdp_transformer_layer_cls_to_wrap = [
  "A",  # the encoder
]  # blocks
# mixed_precision = "fp16"  # overflows
gradient_clipping = 1e0 # the last line)");
  ASSERT_EQ(converse("\n\n2\n\n\n\nB\nbf16\n\n0.5\n", cluster).status, 0);
  EXPECT_THAT(read_file(own_file), testing::StartsWith(R"(# Für Zoë
  "CPU"='yes'#é
num_processes = 2   # é, all
rdzv_id = "é # 1"  # ours
use_fsdp = true
fsdp_auto_wrap_policy = """TRANSFORMER_BASED_WRAP"""
# fsdp_transformer_layer_cls_to_wrap = [
#   "A",  # the encoder
# ]  # blocks
fsdp_transformer_layer_cls_to_wrap = ["B"]
# mixed_precision = "fp16"  # overflows
mixed_precision = "bf16"
gradient_clipping = 0.5 # the last line
)"));
  const std::string saved = read_file(own_file);
  EXPECT_EQ(converse("", cluster).status, 0);
  EXPECT_EQ(read_file(own_file), saved);

  EXPECT_EQ(converse("no\n\n\n\n\n\n\nNO_WRAP\nno\n", cluster).status, 0);
  EXPECT_THAT(read_file(own_file),
              mentions("\"CPU\"=false#é\n", "policy = \"NO_WRAP\"\n", "to_wrap = [\"B\"]"));
  expect_settings(show(own_file),
                  {{"wrap_classes", nlohmann::json::array()}, {"mixed_precision", "no"}});
}

TEST_F(Wizard, StoppingRestoresTheTerminalAndLeavesTheFile) {
  const std::string before = "# mine\nnum_processes = 3\n";
  write_file(own_file, before);
  const std::vector<std::pair<std::string, int>> stops = {
      {"\x03", 128 + SIGINT}, {"\x04", 2}, {"", 128 + SIGTERM}};
  for (const auto& [keys, status] : stops) {
    for (const bool in_menu : {true, false}) {
      Screen screen(muster({"config"}, cluster + Command{"NO_COLOR=1"}));
      if (!in_menu) screen.answer("CPUs only?", "y\r\r");
      screen.answer(in_menu ? "CPUs only?" : "How many ranks", keys);
      if (keys.empty()) ::kill(screen.pid(), SIGTERM);
      EXPECT_EQ(screen.status(), status);
      EXPECT_TRUE(screen.is_restored());
      EXPECT_THAT(screen.shown(), mentions("nothing was saved"));
      EXPECT_THAT(screen.shown(), testing::Not(testing::ContainsRegex("\x1b\\[[0-9]+m")));
      EXPECT_EQ(read_file(own_file), before);
    }
  }
}

TEST_F(Wizard, ProposesWhatItFinds) {
  const Outcome first = converse("", cluster + Command{"CUDA_VISIBLE_DEVICES=2,GPU-a0"});
  EXPECT_THAT(first.out, mentions("2 x Big GPU", "Slurm"));
  EXPECT_EQ(occurrences(first.out, "\x1b"), 0U);
  expect_settings(show(own_file), {{"cpu", false}, {"num_processes", 2}});

  std::filesystem::remove(own_file);
  const Command allocation = {"SLURM_JOB_ID=1", "SLURM_JOB_NODELIST=node[1-4]",
                              "SLURM_TASKS_PER_NODE=2(x4)"};
  EXPECT_THAT(converse("", cluster + allocation).out, mentions("4 nodes", "[slurm]"));
  EXPECT_THAT(read_file(own_file), mentions("\n# num_processes"));

  write_file(own_file, "cpu = true\nbackend = 'mpi'\nnum_processes = 7\n");
  converse("no\n", cluster);
  expect_settings(show(own_file), {{"backend", "auto"}, {"num_processes", 3}});
}

TEST_F(Wizard, AsksEveryQuestionOfTheTableWhereItAppliesAndSavesEachAnswer) {
  const Outcome gpus = converse(
      "no\r\nlaunchers\n1\n3\n3\n2\nnode0:1\nnode0\n1234\n0,2\n7\n9\n6\nyes\nwhat\nhybrid_"
      "shard\n3\n"
      "yes\nSIZE_BASED_WRAP\n1e6\nfp16\n8\n0.5\nyes\n",
      cluster);
  EXPECT_THAT(gpus.out, mentions("at least 2", "from 0 to 2", "address alone", "share it equally",
                                 "6 at most", "'what' is not on the list"));
  const Outcome saved = show(own_file);
  expect_settings(saved, {{"num_machines", 3},
                          {"machine_rank", 2},
                          {"main_process_ip", "node0"},
                          {"main_process_port", 1234},
                          {"gpu_ids", nlohmann::json::array({"0", "2"})},
                          {"num_processes", 6},
                          {"sharding", "hybrid_shard"},
                          {"fsdp_shard_size", 3},
                          {"offload_params", true},
                          {"fsdp_min_num_params", 1'000'000},
                          {"mixed_precision", "fp16"},
                          {"gradient_accumulation_steps", 8},
                          {"gradient_clipping", 0.5},
                          {"activation_checkpointing", true}});
  converse("", cluster);
  EXPECT_EQ(settings_in(show(own_file)), settings_in(saved));

  file_with("hosts", "node0\nnode1\n");
  write_file(own_file, "mpirun_hostfile = 'gone'\ngpu_ids = [0]\nmax_restarts = 2\n");
  const Outcome cpus = converse("yes\n\n\n~/hosts\nyes\n1\n2\n\nA\n\n\n\n\nyes\n", cluster);
  EXPECT_THAT(cpus.out, mentions("cannot read the hostfile gone", "at least one"));
  expect_settings(show(own_file), {{"mpirun_hostfile", home / "hosts"},
                                   {"gpu_ids", nlohmann::json::array()},
                                   {"enable_cpu_affinity", true},
                                   {"max_restarts", 2}});
  for (const Setting& setting : setting_table()) {
    EXPECT_THAT(gpus.out + cpus.out, mentions(setting.question));
  }
}

TEST_F(Wizard, SavesNothingUnlessItIsAnsweredToTheEndAndAgreedWith) {
  const auto answered = [&](const std::string& answers) {
    return Subprocess(muster({"config"}, cluster), answers).wait();
  };
  EXPECT_THAT(answered("yes\n").err, mentions("input ended"));
  std::string nonsense;
  for (int i = 0; i < 50; ++i) nonsense += "what\n";
  EXPECT_THAT(answered(nonsense).err, mentions("10 answers in a row"));
  EXPECT_THAT(answered("yes\n\n1\n\n\n\n\nno\n").out, mentions("Nothing was saved"));
  EXPECT_FALSE(std::filesystem::exists(own_file));
  write_file(own_file, "format_version = 9\n");
  expect_refusal(converse("", cluster), "newer Muster");
}

}  // namespace
}  // namespace muster::test
