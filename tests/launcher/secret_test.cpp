#include <fmt/format.h>
#include <sys/stat.h>

#include <deque>
#include <set>

#include "base/network.h"
#include "base/secret_file.h"
#include "tests/launcher/shell.h"

namespace muster::test {
namespace {

class Secrets : public testing::Test {
 protected:
  std::string private_file(const std::string& name, const std::string& text) const {
    write_file(folder / name, text);
    ::chmod((folder / name).c_str(), 0600);
    return folder / name;
  }

  Command at_home(const std::string& home) const {
    return {"env", "--unset=XDG_CONFIG_HOME", "HOME=" + home,
            "TMPDIR=" + temporary.path().string()};
  }

  Command machine(int rank, int machines = 2) const {
    return launch_machine(rank, machines, machines, Address::local_end(reservation).port());
  }

  /// Starts all launchers at once, and returns the secrets that their ranks got.
  std::set<std::string> meet(const Command& user, int machines) const {
    std::deque<Subprocess> jobs;
    for (int rank = 0; rank < machines; ++rank) {
      jobs.emplace_back(user + machine(rank, machines) + Command{"printenv", kJobSecretVariable});
    }
    std::set<std::string> secrets;
    for (Subprocess& job : jobs) {
      const Outcome outcome = job.wait();
      EXPECT_EQ(outcome.status, 0) << outcome.err;
      secrets.insert(outcome.out);
    }
    return secrets;
  }

  const TempDir folder;
  const TempDir temporary;
  const Descriptor reservation = Address::resolve(kLoopback, 0).bind();
};

TEST_F(Secrets, AreTheSameHoweverAnEditorSavesThem) {
  for (const char* text : {"sesame", "sesame\n", "sesame\r\n", "\xEF\xBB\xBFsesame\r\n",
                           " sesame \n\n", "ses\r\name\r\n"}) {
    EXPECT_EQ(load_secret(private_file("secret", text), false).text(), "sesame");
  }
  const std::string binary("\0\xff\0a", 4);
  EXPECT_EQ(load_secret(private_file("secret", binary), false).text(), binary);
}

TEST_F(Secrets, AFileThatIsNoSecretIsRefusedWithTheRemedy) {
  const auto loading = [](const std::string& file) { return [=] { load_secret(file, true); }; };
  for (const char* text : {"", "\xEF\xBB\xBF \r\n"}) {
    EXPECT_THAT(loading(private_file("empty", text)), fails_with("it is empty", "/dev/urandom"));
  }
  for (const mode_t mode : {0640, 0604, 0620}) {
    ::chmod(private_file("open", "text").c_str(), mode);
    EXPECT_THAT(loading(folder / "open"), fails_with(folder / "open", "chmod 600"));
  }
  EXPECT_THAT(loading(folder / "absent"), fails_with("does not exist", "/dev/urandom"));
  EXPECT_THAT(loading(private_file("large", std::string(70000, 'x'))), fails_with("larger than"));
  ASSERT_EQ(::mkfifo((folder / "pipe").c_str(), 0600), 0);
  EXPECT_THAT(loading(folder / "pipe"), fails_with("not a plain file"));
  if (::chown(private_file("theirs", "text").c_str(), ::geteuid() + 1, 0) == 0) {
    EXPECT_THAT(loading(folder / "theirs"), fails_with("belongs to another user"));
  }
  EXPECT_THAT(run(launch(1) + Command{"--secret-file", folder / "open", "true"}).err,
              mentions("chmod 600"));
}

TEST_F(Secrets, LaunchersThatStartTogetherMakeOneAndRanksGetANewOneEachTime) {
  const std::set<std::string> first = meet(at_home(folder.path()), 8);
  ASSERT_EQ(first.size(), 1U);
  const std::filesystem::path file = folder / ".config/muster/secret";
  const std::string text = read_file(file);
  EXPECT_THAT(text, testing::MatchesRegex("[0-9a-f]{64}\n"));
  EXPECT_EQ(std::filesystem::status(file).permissions(), std::filesystem::perms(0600));
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(file.parent_path()), {}), 1);
  EXPECT_FALSE(first.contains(text));
  EXPECT_NE(meet(at_home(folder.path()), 2), first);
  EXPECT_EQ(read_file(file), text);
}

TEST_F(Secrets, OneLauncherNeedsNoFile) {
  for (const std::string& backend : cpu_backends()) {
    const Outcome job = run(at_home(folder.path()) + launch(2) +
                            Command{"--backend", backend, "printenv", kJobSecretVariable});
    const std::vector<std::string> lines = lines_of(job.out);
    ASSERT_EQ(lines.size(), 2U) << job.err;
    EXPECT_EQ(lines[0].size(), 64U);
    EXPECT_EQ(lines[0], lines[1]);
  }
  EXPECT_FALSE(std::filesystem::exists(folder / ".config"));
}

TEST_F(Secrets, SeveralOnOneMachineNeedNoHomeButThoseOnSeveralDo) {
  // Not even root can make a folder in a file.
  write_file(folder / "closed/.config", "");
  for (const std::string& home : {folder / "absent", folder / "closed", std::string()}) {
    EXPECT_EQ(meet(at_home(home), 2).size(), 1U);
    // The address is not loopback, and the launcher ends before it uses it.
    Command elsewhere = machine(1);
    *std::ranges::find(elsewhere, kLoopback) = "0.0.0.0";
    const Outcome job = run(at_home(home) + elsewhere + Command{"--timeout", "1", "true"});
    EXPECT_THAT(job.err, mentions("cannot make a secret", "--secret-file"));
  }
  EXPECT_FALSE(std::filesystem::exists(folder / "absent"));
  EXPECT_TRUE(std::filesystem::exists(temporary / fmt::format("muster-secret-{}", ::geteuid())));
}

TEST_F(Secrets, ALauncherWithAnotherIsToldWhatToDoAndTheJobGoesOn) {
  const auto with = [&](const std::string& name, const std::string& text) {
    return Command{"--secret-file", private_file(name, text), "echo", "ran"};
  };
  Subprocess coordinator(machine(0) + with("first", "sesame\n"));
  const Outcome wrong = run(machine(1) + with("wrong", "barley\n"));
  EXPECT_EQ(wrong.status, 1);
  EXPECT_EQ(wrong.out, "");
  EXPECT_THAT(wrong.err, mentions("another secret than " + folder / "wrong", "Copy machine 0's"));
  EXPECT_EQ(run(machine(1) + with("copy", "sesame\r\n")).out, "ran\n");
  const Outcome led = coordinator.wait();
  EXPECT_EQ(led.status, 0);
  EXPECT_THAT(led.err, mentions("turned away a launcher at 127.0.0.1", folder / "first"));
}

TEST_F(Secrets, MpirunIsGivenTheNameOfTheFileAndNotWhatIsInIt) {
  if (cpu_backends().size() == 1) GTEST_SKIP() << "there is no MPI";
  write_file(folder / "hosts", "localhost slots=2\n");
  const Outcome job = run(launch(2) +
                          Command{"--mpirun-hostfile", folder / "hosts", "--secret-file",
                                  private_file("secret", "sesame")} +
                          shell(R"(cat /proc/$PPID/cmdline /proc/$PPID/environ | tr '\0' '\n')"));
  EXPECT_EQ(job.status, 0) << job.err;
  EXPECT_THAT(job.out, mentions("MUSTER_SECRET_FILE=" + folder / "secret"));
  EXPECT_THAT(job.out, testing::Not(mentions("sesame")));
}

}  // namespace
}  // namespace muster::test
