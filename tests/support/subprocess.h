#pragma once

#include <sys/types.h>

#include <chrono>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

namespace muster::test {

using Command = std::vector<std::string>;
Command operator+(Command first, const Command& second);

/// A program of this build: `muster`, `muster-train`, or a test program.
std::string program(const std::string& name);
/// `muster launch` with that many ranks, to be followed by flags and a program.
Command launch(int ranks);
/// The same for one of several launchers that meet on loopback. `ranks` counts all of theirs.
Command launch_machine(int machine, int machines, int ranks, int port);
/// Those that this build has.
std::vector<std::string> cpu_backends();
/// `tcp`, if this build has it. It differs from `shm` only for ranks that pose as several machines.
std::vector<std::string> network_backends();

std::string read_file(const std::filesystem::path& path);
void write_file(const std::filesystem::path& path, const std::string& text);
std::vector<std::string> lines_of(const std::string& text);
std::size_t occurrences(const std::string& text, const std::string& part);
/// Returns false if the condition was still false after a generous while.
bool eventually(const std::function<bool()>& condition);
/// A zombie is not.
bool is_running(pid_t pid);

/// Removed, with all that it holds, on destruction.
class TempDir {
 public:
  TempDir();
  TempDir(const TempDir&) = delete;
  TempDir& operator=(const TempDir&) = delete;
  ~TempDir();

  const std::filesystem::path& path() const { return path_; }
  std::string operator/(const std::string& name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
};

struct Outcome {
  /// As a shell would give it.
  int status = 0;
  std::string out;
  std::string err;
};

/// A child process, killed on destruction if it still runs.
class Subprocess {
 public:
  explicit Subprocess(Command command, const std::string& input = "");
  Subprocess(const Subprocess&) = delete;
  Subprocess& operator=(const Subprocess&) = delete;
  ~Subprocess();

  pid_t pid() const { return pid_; }
  /// What it has written so far.
  std::string out() const { return read_file(folder_ / "out"); }
  std::string err() const { return read_file(folder_ / "err"); }
  /// Throws if it is still running after `limit`.
  Outcome wait(std::chrono::seconds limit = std::chrono::seconds(50));

 private:
  TempDir folder_;
  pid_t pid_ = -1;
};

inline Outcome run(Command command) { return Subprocess(std::move(command)).wait(); }

}  // namespace muster::test
