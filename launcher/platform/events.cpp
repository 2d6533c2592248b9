#include "launcher/platform/events.h"

#include <fcntl.h>
#include <sys/signalfd.h>
#include <sys/time.h>

#include <algorithm>

#include "base/fail.h"

namespace muster::launcher {

bool is_interrupt(int signal) {
  return signal == SIGINT || signal == SIGTERM || signal == SIGHUP || signal == SIGQUIT;
}

void make_interrupting(int signal) {
  struct sigaction action{};
  action.sa_handler = [](int /*signal*/) {};
  ::sigaction(signal, &action, nullptr);
  sigset_t only;
  ::sigemptyset(&only);
  ::sigaddset(&only, signal);
  ::pthread_sigmask(SIG_UNBLOCK, &only, nullptr);
}

Events::Events() {
  // Otherwise a descriptor of ours would take the number of a closed standard stream.
  for (const int fd : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (::fcntl(fd, F_GETFD) < 0) ::open("/dev/null", O_RDWR);
  }
  ::sigemptyset(&blocked_);
  for (const int signal : {SIGCHLD, SIGINT, SIGTERM, SIGQUIT, SIGUSR1, SIGUSR2, SIGTSTP, SIGPIPE}) {
    ::sigaddset(&blocked_, signal);
  }
  // Under nohup, a hang-up must stay ignored.
  if (struct sigaction hangup{};
      ::sigaction(SIGHUP, nullptr, &hangup) == 0 && hangup.sa_handler != SIG_IGN) {
    ::sigaddset(&blocked_, SIGHUP);
  }
  ::sigprocmask(SIG_BLOCK, &blocked_, nullptr);
  // Inherited as ignored, SIGCHLD would discard the ranks' statuses, and ranks would miss SIGINT.
  for (const int signal : {SIGCHLD, SIGINT, SIGQUIT}) std::signal(signal, SIG_DFL);
  signals_ = Descriptor(::signalfd(-1, &blocked_, SFD_CLOEXEC | SFD_NONBLOCK));
  if (!signals_) fail("cannot watch for signals: {}", errno_text());
}

int Events::wait() {
  using std::chrono::milliseconds;
  milliseconds limit = std::chrono::hours(1);
  if (const auto deadline = std::exchange(deadline_, std::nullopt)) {
    limit = std::clamp(std::chrono::ceil<milliseconds>(*deadline - Clock::now()), {}, limit);
  }
  wake_for(signals_.get());
  ::poll(watched_.data(), watched_.size(), static_cast<int>(limit.count()));
  watched_.clear();

  signalfd_siginfo info{};
  if (::read(signals_.get(), &info, sizeof info) != sizeof info) return 0;
  if (info.ssi_signo == SIGCHLD) first_to_end_ = static_cast<pid_t>(info.ssi_pid);
  return translate(static_cast<int>(info.ssi_signo));
}

int Events::translate(int signal) {
  if (signal == SIGCHLD || signal == SIGPIPE) return 0;
  if (signal == SIGTSTP) return SIGSTOP;
  if (!is_interrupt(signal)) return signal;
  if (!interrupted_at_) {
    interrupted_at_ = Clock::now();
    return signal;
  }
  // Tools such as `timeout` send one interrupt twice, to the process and to its group.
  const bool is_second = Clock::now() - *interrupted_at_ > std::chrono::milliseconds(100);
  return signal == SIGINT && is_second ? SIGKILL : 0;
}

void Events::interruptibly(const std::function<void()>& body) const {
  sigset_t interrupts;
  ::sigemptyset(&interrupts);
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGQUIT}) ::sigaddset(&interrupts, signal);
  ::sigprocmask(SIG_UNBLOCK, &interrupts, nullptr);
  if (was_interrupted()) {
    constexpr timeval kMoment{.tv_usec = 500'000};
    const itimerval repeating{kMoment, kMoment};
    make_interrupting(SIGALRM);
    ::setitimer(ITIMER_REAL, &repeating, nullptr);
  }
  body();
  const itimerval off{};
  ::setitimer(ITIMER_REAL, &off, nullptr);
  ::sigprocmask(SIG_BLOCK, &blocked_, nullptr);
}

}  // namespace muster::launcher
