#include "launcher/guardian.h"

#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>
#include <tuple>
#include <vector>

#include "launcher/pipe.h"
#include "launcher/session.h"

namespace muster::launcher {
namespace {

[[noreturn]] void guard(int reader) {
  // A session and a name of its own, so that killing the launcher by group or by name spares it.
  ::setsid();
  ::prctl(PR_SET_NAME, "rank-guardian");
  for (const int fd : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) ::close(fd);
  std::vector<pid_t> leaders;
  // The pipe ends when the launcher does.
  for (pid_t leader = 0; ::read(reader, &leader, sizeof leader) == sizeof leader;) {
    leaders.push_back(leader);
  }
  for (const pid_t leader : leaders) end_session(leader);
  ::_exit(0);
}

}  // namespace

Guardian::Guardian() {
  Pipe pipe = make_pipe();
  pid_ = ::fork();
  if (pid_ < 0) fail("cannot start a process: {}", errno_text());
  if (pid_ == 0) {
    pipe.writer.close();
    guard(pipe.reader.get());
  }
  writer_ = std::move(pipe.writer);
}

Guardian::~Guardian() {
  ::kill(pid_, SIGKILL);
  ::waitpid(pid_, nullptr, 0);
}

void Guardian::watch_this_process() const {
  const pid_t self = ::getpid();
  std::ignore = ::write(writer_.get(), &self, sizeof self);
}

}  // namespace muster::launcher
