#include "launcher/job.h"

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <deque>
#include <iostream>

#include "launcher/cores.h"
#include "launcher/output.h"
#include "launcher/report.h"
#include "settings/port.h"

namespace muster::launcher {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

/// After a failure the job cannot go on, so the other ranks get only a moment to end by themselves.
constexpr Seconds kGraceAfterFailure{1.0};

sigset_t block_signals() {
  sigset_t signals;
  ::sigemptyset(&signals);
  for (const int signal : {SIGCHLD, SIGINT, SIGTERM, SIGQUIT, SIGUSR1, SIGUSR2, SIGTSTP, SIGPIPE}) {
    ::sigaddset(&signals, signal);
  }
  // Under nohup, a hang-up must stay ignored.
  if (struct sigaction hangup{};
      ::sigaction(SIGHUP, nullptr, &hangup) == 0 && hangup.sa_handler != SIG_IGN) {
    ::sigaddset(&signals, SIGHUP);
  }
  ::sigprocmask(SIG_BLOCK, &signals, nullptr);
  // Inherited as ignored, SIGCHLD would discard the ranks' statuses, and ranks would miss SIGINT.
  for (const int signal : {SIGCHLD, SIGINT, SIGQUIT}) std::signal(signal, SIG_DFL);
  return signals;
}

/// Otherwise a pipe of ours would take the number of a closed standard stream.
void open_standard_streams() {
  for (const int fd : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (::fcntl(fd, F_GETFD) < 0) ::open("/dev/null", O_RDWR);
  }
}

class Job {
 public:
  Job(const Settings& settings, const std::vector<std::string>& command)
      : grace_(settings.grace_period_seconds), port_(bind_loopback(settings.main_process_port)) {
    const int cores = usable_cores();
    for (int rank = 0; rank < settings.num_processes; ++rank) {
      const Descriptor out = output_.connect(rank, STDOUT_FILENO);
      const Descriptor err = output_.connect(rank, STDERR_FILENO);
      ranks_.emplace_back(
          ProcessSpec{.command = command,
                      .variables = rank_variables(settings, rank, bound_port(port_), cores),
                      .keeps_input = rank == 0,
                      .output_fd = out.get(),
                      .error_fd = err.get()},
          *guardian_);
      running_.push_back(rank);
    }
    output_.start();
  }

  int run() {
    while (!running_.empty()) handle(next_signal());
    signal_all(SIGKILL);  // Whatever the ranks left running.
    guardian_.reset();
    ranks_.clear();

    // What is left can block on whoever reads our output, and must not make us deaf to signals.
    ::sigdelset(&signals_, SIGPIPE);
    ::sigprocmask(SIG_UNBLOCK, &signals_, nullptr);
    output_.finish();

    if (failure_) {
      failure_->last_lines = output_.last_lines(failure_->rank);
      std::cerr << failure_report(*failure_);
      return failure_->ending.status();
    }
    if (interrupt_ == 0) return 0;
    std::cerr << fmt::format("muster: the job was stopped by {}\n{}", signal_name(interrupt_),
                             notes_);
    return 128 + interrupt_;
  }

 private:
  /// `si_signo` is 0 if the deadline came first.
  siginfo_t next_signal() const {
    siginfo_t info{};
    timespec limit{};
    if (deadline_) {
      const auto left = std::max(Clock::duration::zero(), *deadline_ - Clock::now());
      const auto whole = std::chrono::floor<std::chrono::seconds>(left);
      limit = {whole.count(), std::chrono::nanoseconds(left - whole).count()};
    }
    if (::sigtimedwait(&signals_, &info, deadline_ ? &limit : nullptr) < 0) info.si_signo = 0;
    return info;
  }

  void handle(const siginfo_t& info) {
    switch (info.si_signo) {
      case 0:
        if (deadline_ && Clock::now() >= *deadline_) kill_now();
        break;
      case SIGCHLD:
        collect_endings(info.si_pid);
        break;
      case SIGUSR1:
      case SIGUSR2:
        for (const Process& rank : ranks_) ::kill(rank.pid(), info.si_signo);
        break;
      case SIGTSTP:
        signal_all(SIGSTOP);
        std::raise(SIGSTOP);
        signal_all(SIGCONT);
        break;
      case SIGPIPE:
        break;
      default:
        interrupt(info.si_signo);
    }
  }

  void interrupt(int signal) {
    if (!failure_ && interrupt_ == 0) {
      interrupt_ = signal;
      ask_to_end(signal, grace_);
    } else if (signal == SIGINT && is_second_interrupt()) {
      kill_now();
    }
  }

  /// Tools such as `timeout` send one interrupt twice, to the process and to its group.
  bool is_second_interrupt() const {
    return Clock::now() - asked_at_ > std::chrono::milliseconds(100);
  }

  void collect_endings(pid_t first) {
    // Several ranks can end behind one signal; it carries the number of the earliest.
    std::vector<int> ranks = std::exchange(running_, {});
    std::ranges::stable_partition(ranks, [&](int rank) { return process(rank).pid() == first; });
    const bool already_ending = failure_ || interrupt_ != 0;
    for (const int rank : ranks) {
      const std::optional<Ending> ending = process(rank).ending();
      if (!ending) {
        running_.push_back(rank);
      } else if (ending->status() != 0) {
        note_failure(rank, *ending, already_ending);
      }
    }
    std::ranges::sort(running_);
    if (failure_ && !already_ending) {
      failure_->stopped = running_;
      ask_to_end(SIGTERM, kGraceAfterFailure);
    }
  }

  void note_failure(int rank, Ending ending, bool was_asked_to_end) {
    std::string message = process(rank).take_error_message();
    if (was_asked_to_end) {
      // A rank may fail while it saves its work on the way out.
      if (!message.empty()) notes_ += fmt::format("error on rank {}: {}\n", rank, message);
    } else if (failure_) {
      failure_->also_failed.push_back(rank);
    } else {
      failure_ = {.rank = rank,
                  .pid = process(rank).pid(),
                  .ending = ending,
                  .message = std::move(message)};
    }
  }

  void ask_to_end(int signal, Seconds grace) {
    signal_all(signal);
    signal_all(SIGCONT);
    asked_at_ = Clock::now();
    deadline_ = asked_at_ + std::chrono::duration_cast<Clock::duration>(grace);
  }

  void kill_now() {
    for (const int rank : running_) {
      notes_ +=
          fmt::format("  rank {} did not end in time and was killed; see --grace-period\n", rank);
    }
    signal_all(SIGKILL);
    deadline_.reset();
  }

  void signal_all(int signal) const {
    for (const Process& rank : ranks_) rank.signal_group(signal);
  }

  const Process& process(int rank) const { return ranks_[static_cast<std::size_t>(rank)]; }

  sigset_t signals_ = block_signals();
  std::optional<Guardian> guardian_{std::in_place};
  Seconds grace_;
  Descriptor port_;
  Output output_;
  std::deque<Process> ranks_;
  std::vector<int> running_;

  std::optional<Failure> failure_;
  int interrupt_ = 0;
  Clock::time_point asked_at_;
  std::optional<Clock::time_point> deadline_;
  /// Shown if the job was interrupted.
  std::string notes_;
};

}  // namespace

int run_job(const Settings& settings, const std::vector<std::string>& command) {
  open_standard_streams();
  return Job(settings, command).run();
}

}  // namespace muster::launcher
