#pragma once

#include <poll.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <functional>
#include <optional>
#include <utility>
#include <vector>

#include "base/network.h"

namespace muster::launcher {

using Clock = std::chrono::steady_clock;

inline Clock::time_point from_now(Seconds delay) {
  return Clock::now() + std::chrono::duration_cast<Clock::duration>(delay);
}

/// Says when to tell the user again what is being waited for.
class Reminder {
 public:
  explicit Reminder(Seconds first = Seconds(1)) : next_(from_now(first)) {}

  Clock::time_point next() const { return next_; }
  bool is_due() {
    if (Clock::now() < next_) return false;
    next_ = from_now(Seconds(30));
    return true;
  }

 private:
  Clock::time_point next_;
};

/// Counts how long something has been stalled without a break. Check it once in a round: a much
/// longer gap means that this process was suspended, and does not count.
class StallTimer {
 public:
  static constexpr Seconds kRound{0.25};

  explicit StallTimer(Seconds limit) : limit_(limit) {}

  bool has_run_out(bool is_stalled) {
    const Clock::time_point now = Clock::now();
    const Seconds gap = std::min<Seconds>(now - std::exchange(checked_, now), 5 * kRound);
    stalled_for_ = is_stalled ? stalled_for_ + gap : Seconds(0);
    return is_stalled && stalled_for_ >= limit_;
  }

 private:
  Seconds limit_;
  Seconds stalled_for_{0};
  Clock::time_point checked_ = Clock::now();
};

/// From now on that signal does nothing but cut short the system call that it meets.
void make_interrupting(int signal);

/// Whether the signal asks a job to end.
bool is_interrupt(int signal);

/// Where the launcher sleeps. Each part says what to wake for, and checks for itself afterwards.
class Events {
 public:
  /// From now on the signals that concern a job come through here.
  Events();

  /// These hold for the next `wait`. A negative descriptor is ignored.
  void wake_for(int fd) { watched_.push_back({fd, POLLIN, 0}); }
  void wake_at(Clock::time_point time) { deadline_ = std::min(time, deadline_.value_or(time)); }

  /// Returns the signal to pass on to the ranks, or 0. Only the first interrupt is passed on, and
  /// a second Ctrl-C as SIGKILL. Ctrl-Z is SIGSTOP, after which the caller must `suspend`.
  int wait();
  /// Stops this process, and returns once it is continued.
  static void suspend() { std::raise(SIGSTOP); }
  /// Several children can end behind one signal. This is the earliest.
  pid_t first_to_end() const { return first_to_end_; }

  bool was_interrupted() const { return interrupted_at_.has_value(); }

  /// For a write that can block on whoever reads our output, and must not make us deaf to Ctrl-C.
  /// If an interrupt has come already, the write fails after a moment.
  void interruptibly(const std::function<void()>& body) const;

 private:
  int translate(int signal);

  sigset_t blocked_{};
  Descriptor signals_;
  std::vector<pollfd> watched_;
  std::optional<Clock::time_point> deadline_;
  std::optional<Clock::time_point> interrupted_at_;
  pid_t first_to_end_ = 0;
};

}  // namespace muster::launcher
