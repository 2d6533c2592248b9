#include "base/network.h"
#include "base/table.h"
#include "tests/launcher/config.h"

namespace muster::test {
namespace {

class Commands : public AtHome {};

TEST(Launch, GivesRanksWhatItsDryRunSays) {
  const Descriptor reservation = Address::resolve(kLoopback, 0).bind();
  const std::string port = std::to_string(Address::local_end(reservation).port());
  const Command flags = {"--main-process-port", port, "--rdzv-id", "it's $a"};
  const Command rank = shell(
                           R"sh(env | grep -E '^(MUSTER|MASTER|GROUP|ROLE|LOCAL|RANK|WORLD|OMP)' |
                 sed "/MUSTER_ERROR_PIPE/d; /MUSTER_JOB_SECRET/d; s/^/$RANK /"
                 for word; do echo "[$word]"; done)sh") +
                       Command{"sh", "two words", "", "'", "$HOME;`id`", "*", "~", "a\\b", "#"};
  const Outcome dry = run(launch(2) + flags + Command{"--dry-run"} + rank);
  const std::vector<std::string> real = lines_of(run(launch(2) + flags + rank).out);
  EXPECT_THAT(real, testing::IsSupersetOf({"1 LOCAL_RANK=1", "[$HOME;`id`]"}));
  // One rank after the other, because a shell does not keep their lines apart.
  std::string script;
  for (const std::string& line : lines_of(dry.out)) {
    script += (line.ends_with(" &") ? line + " wait" : line) + "\n";
  }
  EXPECT_THAT(lines_of(run(shell(script)).out), testing::UnorderedElementsAreArray(real));
}

TEST_F(Commands, ADryRunStartsAndMakesNothing) {
  const Outcome dry =
      run(muster({"launch", "--dry-run", "--log-dir", home / "logs", "touch", home / "made"}));
  EXPECT_THAT(dry.out, mentions("touch"));
  EXPECT_TRUE(std::filesystem::is_empty(home.path()));
}

TEST_F(Commands, HelpIsGroupedAndHasExamples) {
  EXPECT_THAT(run(muster({"--version"})).out, testing::MatchesRegex("muster [0-9.]+\n"));
  for (const Command& command : std::vector<Command>{{},
                                                     {"launch"},
                                                     {"config"},
                                                     {"config", "default"},
                                                     {"config", "show"},
                                                     {"config", "import"},
                                                     {"env"},
                                                     {"test"},
                                                     {"estimate-memory"},
                                                     {"merge-weights"},
                                                     {"completion"}}) {
    const Outcome help = run(muster(command + Command{"--help"}));
    EXPECT_EQ(help.status, 0);
    EXPECT_THAT(help.out, mentions("\nExamples:\n  "));
  }
  const std::string help = run(muster({"launch", "-h"})).out;
  for (const Setting& setting : setting_table()) {
    EXPECT_THAT(help, mentions(setting.flag(), "\n" + setting.group + ":"));
  }
}

TEST_F(Commands, ASlipGetsTheNearestName) {
  expect_refusal(run(muster({"lanch", "true"})), "'lanch'", "nearest is launch");
  expect_refusal(run(muster({"config", "shw"})), "nearest is show");
  expect_refusal(run(muster({"launch", "--num_proceses", "2", "true"})), "is --num-processes");
  expect_refusal(run(muster({"config", "--config-file", "a.toml", "show"})), "flags go after");
  expect_refusal(run(muster({"completion", "fish"})), "bash and zsh");
  expect_refusal(run(muster({})), "--help");
}

TEST_F(Commands, BashCompletesCommandsFlagsAndValues) {
  const std::string script = file_with("completion", run(muster({"completion", "bash"})).out);
  const auto offers = [&](const Command& words) {
    const Outcome bash = run(Command{"bash", "-c",
                                     R"(source "$0"; COMP_WORDS=(muster "$@"); COMP_CWORD=$#
                                        _muster; echo "${COMPREPLY[*]}")",
                                     script} +
                             words);
    return bash.out + bash.err;
  };
  EXPECT_EQ(offers({"co"}), "config completion\n");
  EXPECT_EQ(offers({"config", ""}), "default show import\n");
  EXPECT_EQ(offers({"completion", "z"}), "zsh\n");
  EXPECT_EQ(offers({"config", "show", "--j"}), "--json\n");
  EXPECT_EQ(offers({"launch", "--num-processes", "2", "--use_f"}), "--use-fsdp\n");
  EXPECT_EQ(offers({"launch", "--cpu", "--mixed_precision", ""}), "no fp16 bf16\n");
  EXPECT_EQ(offers({"launch", "--backend", "=", "s"}), "shm\n");
  EXPECT_EQ(offers({"launch", "./train", "--use"}), "\n");
}

TEST_F(Commands, TheManualListsEverySetting) {
  const std::string manual = read_file(source_file("docs/launching.md"));
  for (const Setting& setting : setting_table()) {
    EXPECT_THAT(manual, mentions("`" + setting.flag()));
  }
}

}  // namespace
}  // namespace muster::test
