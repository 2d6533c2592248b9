#include "launcher/platform/process.h"

#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <sstream>
#include <thread>
#include <tuple>

#include "base/error_channel.h"
#include "base/text.h"
#include "launcher/platform/cores.h"
#include "launcher/platform/events.h"
#include "launcher/platform/pipe.h"
#include "launcher/platform/session.h"

namespace muster::launcher {
namespace {

namespace fs = std::filesystem;

constexpr int kNotFound = 127;
constexpr int kNotRunnable = 126;

StartError start_error(const fs::path& path, int code) {
  std::error_code ignored;
  std::string cause = errno_text(code);
  const bool missing = !fs::exists(path, ignored) && code == ENOENT;
  if (missing) {
    cause = "there is no such file; check the path, and that the program has been built";
  } else if (fs::is_directory(path, ignored)) {
    cause = "it is a folder, not a program";
  } else if (code == ENOENT) {
    cause = "the interpreter that it names is missing; check its #! line, and its line endings";
  } else if (code == EACCES) {
    cause = "it is not executable; run chmod +x on it, or name its interpreter first";
  } else if (code == ENOEXEC) {
    cause = "it is not a program for this machine; a script needs a #! line";
  }
  return {fmt::format("cannot start '{}': {}", path.string(), cause),
          missing ? kNotFound : kNotRunnable};
}

/// Runs in the child. Returns only if the program could not be started, with `errno` set.
void become_rank(const fs::path& path, ProcessSpec& spec, int error_pipe) {
  if (!spec.keeps_input) {
    const Descriptor nothing(::open("/dev/null", O_RDONLY));
    if (!nothing || ::dup2(nothing.get(), STDIN_FILENO) < 0) return;
  }
  if (::dup2(spec.output_fd, STDOUT_FILENO) < 0 || ::dup2(spec.error_fd, STDERR_FILENO) < 0) return;
  ::fcntl(error_pipe, F_SETFD, 0);
  if (spec.inherited_fd >= 0) ::fcntl(spec.inherited_fd, F_SETFD, 0);
  spec.variables[error_channel::kVariable] = error_channel::describe(error_pipe);
  for (const auto& [name, value] : spec.variables) ::setenv(name.c_str(), value.c_str(), 1);

  if (!spec.cpus.empty() && !pin_to(spec.cpus)) return;

  sigset_t none;
  ::sigemptyset(&none);
  ::sigprocmask(SIG_SETMASK, &none, nullptr);
  std::vector<char*> arguments;
  arguments.reserve(spec.command.size() + 1);
  for (std::string& argument : spec.command) arguments.push_back(argument.data());
  arguments.push_back(nullptr);
  ::execv(path.c_str(), arguments.data());
}

}  // namespace

// Not left to `execvp`, because that hands a file that is not a program to a shell.
fs::path locate(const std::string& program) {
  std::error_code ignored;
  if (program.find('/') != std::string::npos) return program;
  std::istringstream folders(environment_variable("PATH").value_or("/usr/bin:/bin"));
  for (std::string folder; std::getline(folders, folder, ':');) {
    fs::path path = fs::path(folder.empty() ? "." : folder) / program;
    if (fs::is_regular_file(path, ignored) && ::access(path.c_str(), X_OK) == 0) return path;
  }
  const std::string remedy = fs::is_regular_file(program, ignored)
                                 ? fmt::format("for the file in this folder, write ./{}", program)
                                 : "check its spelling, or give its path";
  throw StartError(fmt::format("cannot start '{}': it is not on the PATH; {}", program, remedy),
                   kNotFound);
}

Process::Process(ProcessSpec spec, const Reaper* reaper) {
  if (spec.command.empty()) throw StartError("there is no program to start", kNotFound);
  const fs::path path = locate(spec.command.front());
  Pipe errors = make_pipe(O_NONBLOCK);
  Pipe start = make_pipe();
  const pid_t launcher = ::getpid();

  pid_ = ::fork();
  if (pid_ < 0) fail("cannot start a process: {}", errno_text());
  if (pid_ == 0) {
    // A whole session: a mere background group would be stopped when it read from the terminal.
    ::setsid();
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (reaper != nullptr) reaper->watch_this_process();
    if (::getppid() == launcher) become_rank(path, spec, errors.writer.get());
    const int code = errno;
    std::ignore = ::write(start.writer.get(), &code, sizeof code);
    ::_exit(kNotRunnable);
  }

  start.writer.close();
  channel_ = std::move(errors.reader);
  if (int code = 0; ::read(start.reader.get(), &code, sizeof code) == sizeof code) {
    kill_and_reap();
    throw start_error(path, code);
  }
}

Process::~Process() { kill_and_reap(); }

void Process::kill_and_reap() const {
  end_session(pid_);
  // One that is stuck in the kernel is left to init.
  for (const auto deadline = from_now(Seconds(1));
       ::waitpid(pid_, nullptr, WNOHANG) == 0 && Clock::now() < deadline;) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

void Process::signal_all(int signal) const { signal_session(pid_, signal); }

std::optional<Ending> Process::ending() const {
  siginfo_t info{};
  if (::waitid(P_PID, static_cast<id_t>(pid_), &info, WEXITED | WNOHANG | WNOWAIT) != 0) {
    fail("cannot check on process {}: {}", pid_, errno_text());
  }
  if (info.si_pid == 0) return std::nullopt;
  if (info.si_code == CLD_EXITED) return Ending{.code = info.si_status};
  return Ending{.signal = info.si_status};
}

bool Process::is_suspended() const {
  siginfo_t info{};
  return ::waitid(P_PID, static_cast<id_t>(pid_), &info, WSTOPPED | WNOHANG | WNOWAIT) == 0 &&
         info.si_pid != 0;
}

void Process::read_channel() {
  constexpr std::size_t kLongestMessage = std::size_t{1} << 20;
  std::array<char, 4096> buffer;
  while (channel_) {
    const ssize_t size = ::read(channel_.get(), buffer.data(), buffer.size());
    if (size < 0) return;
    if (size == 0 || error_message_.size() > kLongestMessage) channel_.close();
    error_message_.append(buffer.data(), static_cast<std::size_t>(size));
    has_arrived_ |= std::erase(error_message_, error_channel::kArrived) > 0;
    has_stepped_ |= std::erase(error_message_, error_channel::kStepped) > 0;
    has_yielded_ |= std::erase(error_message_, error_channel::kYielded) > 0;
  }
}

}  // namespace muster::launcher
