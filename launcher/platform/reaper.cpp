#include "launcher/platform/reaper.h"

#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>
#include <thread>
#include <tuple>
#include <vector>

#include "launcher/platform/events.h"
#include "launcher/platform/pipe.h"
#include "launcher/platform/session.h"

namespace muster::launcher {
namespace {

void let_it_clean_up(pid_t coordinator, Clock::time_point deadline) {
  // Again and again, because it has a SIGTERM to take even if it was suspended.
  while (Clock::now() < deadline && ::kill(coordinator, SIGCONT) == 0) {
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
}

[[noreturn]] void guard(int reader, Seconds grace) {
  // A session and a name of its own, so that killing the launcher by group or by name spares it.
  ::setsid();
  ::prctl(PR_SET_NAME, "rank-reaper");
  for (const int fd : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) ::close(fd);
  std::vector<pid_t> leaders;
  // The pipe ends when the launcher does.
  for (pid_t coordinator = 0;
       ::read(reader, &coordinator, sizeof coordinator) == sizeof coordinator;) {
    leaders.push_back(coordinator);
  }
  const Clock::time_point deadline = from_now(grace);
  for (const pid_t coordinator : leaders) {
    let_it_clean_up(coordinator, deadline);
    end_session(coordinator);
  }
  ::_exit(0);
}

}  // namespace

Reaper::Reaper(Seconds grace) : grace_(grace) {
  Pipe pipe = make_pipe();
  pid_ = ::fork();
  if (pid_ < 0) fail("cannot start a process: {}", errno_text());
  if (pid_ == 0) {
    pipe.writer.close();
    guard(pipe.reader.get(), grace);
  }
  writer_ = std::move(pipe.writer);
}

Reaper::~Reaper() {
  ::kill(pid_, SIGKILL);
  ::waitpid(pid_, nullptr, 0);
}

void Reaper::watch_this_process() const {
  if (grace_ > Seconds(0)) ::prctl(PR_SET_PDEATHSIG, SIGTERM);
  const pid_t self = ::getpid();
  std::ignore = ::write(writer_.get(), &self, sizeof self);
}

}  // namespace muster::launcher
