#pragma once

#include <deque>
#include <functional>

#include "launcher/agent/output.h"
#include "launcher/platform/events.h"
#include "launcher/platform/pipe.h"
#include "launcher/rendezvous/messages.h"

namespace muster::launcher {

/// After a failure the job cannot go on, so the ranks get only a moment to end by themselves.
inline constexpr Seconds kGraceAfterFailure{1};
/// How long a worker group may take beyond its grace period to say that it has ended.
inline constexpr Seconds kReportingTime{5};

/// The ranks that this process runs, from their start to their end. See Note [The coordinator and
/// its agents].
class WorkerGroup {
 public:
  using Report = std::function<void(const Message&)>;

  /// Starts the ranks. One that cannot be started is reported as a failure. `is_launcher` is false
  /// in an agent, whose output goes to mpirun.
  WorkerGroup(const Settings& settings, const std::vector<std::string>& command, const Start& start,
              bool is_launcher, Report report);

  void watch(Events& events) const;
  /// Call it after each wait. Its last report is `Ended`.
  void update(const Events& events);
  bool has_ended() const { return has_ended_; }

  /// Takes what `Events::wait` returns, or SIGCONT.
  void deliver(int signal);
  /// Ends the ranks within `kGraceAfterFailure`.
  void abort();
  /// In an elastic job: makes `Accelerator::preempted` true.
  void ask_to_regroup() const;

 private:
  void start_ranks(const Settings& settings, const std::vector<std::string>& command,
                   const Start& start);
  void collect_endings(pid_t first);
  void look_for_stalls();
  void note_error(int rank);
  void note_failure(int rank, Ending ending);
  void ask_to_end(int signal, Seconds grace);
  void kill_now();
  void abandon_the_unkillable();
  void signal_all(int signal) const;
  bool ranks_are_gone() const;
  void drain();
  void finish();
  Process& process(int rank) { return ranks_[static_cast<std::size_t>(rank - first_rank_)]; }

  Report report_;
  bool is_launcher_;
  int first_rank_;
  /// Empty in a job on one machine.
  std::string host_;
  Seconds grace_;
  Seconds timeout_;
  Seconds longest_suspension_;
  std::optional<Reaper> reaper_{std::in_place};
  Output output_;
  /// See `elastic::kRegroupVariable`.
  Pipe regroup_;
  std::deque<Process> ranks_;
  std::vector<int> running_;
  /// The fatal errors of the ranks that have ended.
  std::map<int, std::string> errors_;

  Ended outcome_;
  bool has_arrived_ = false;
  bool is_ending_ = false;
  bool was_interrupted_ = false;
  bool was_killed_ = false;
  /// Whether nothing is left but to pass on the last output.
  bool is_draining_ = false;
  bool has_ended_ = false;
  std::optional<Clock::time_point> deadline_;

  /// Whether the whole job is suspended.
  bool is_paused_ = false;
  Clock::time_point next_round_;
  /// By rank.
  std::map<int, int> rounds_suspended_;
  StallTimer output_stall_{timeout_};
  /// Freeing the memory of a large rank can take many seconds.
  StallTimer dying_{std::clamp(timeout_, Seconds(2), Seconds(60))};
};

}  // namespace muster::launcher
