#pragma once

#include "base/secret.h"
#include "launcher/agent/output.h"
#include "launcher/coordinator/run_result.h"
#include "launcher/plan/plan.h"
#include "launcher/platform/events.h"
#include "launcher/platform/process.h"

namespace muster::launcher {

/// What mpirun starts in place of each rank: `muster mpirun-agent HOST PORT JOB`.
inline constexpr const char* kAgentCommand = "mpirun-agent";

/// The one of the MPI that the runtime is linked with, and else whichever is on the PATH.
std::optional<std::string> find_mpirun();

/// How mpirun is started for a plan whose launcher waits at that address. If the plan has hosts,
/// `hostfile` must hold what `print_hostfile` makes of them.
ProcessSpec mpirun_spec(const Plan& plan, const std::string& hostfile,
                        const std::string& coordinator_host, const std::string& coordinator_port,
                        const std::string& job);

/// Takes what all agents have said, by rank, and notes a fault unless they lie as planned. It also
/// counts their `local_size` afresh, which mpirun gets wrong for machines that have one name.
void check_placement(const Plan& plan, const std::vector<Hello*>& agents, RunResult& run_result);

/// One run of mpirun. It places the agents and carries their output; they start and supervise the
/// ranks.
class Mpirun {
 public:
  Mpirun(const Plan& plan, const std::string& coordinator_host, int coordinator_port,
         const std::string& job, const Secret& secret);

  /// Call it after each wait. It notes a fault if mpirun has ended, or stays suspended.
  void update(Events& events, RunResult& run_result);
  /// Takes an agent's message, and notes a fault if it shows that mpirun is stuck.
  void hear(int rank, const Message& message, RunResult& run_result) const;
  /// See `Output::hurry`.
  void hurry() { output_.hurry(); }
  /// Waits for it to pass on the last output and to clean up. It is ended once it has been idle
  /// for `time_limit`. Returns what went wrong, if anything.
  std::string finish(Events& events, Seconds time_limit);

 private:
  std::string bring_to_an_end(Events& events, Seconds time_limit);
  bool ends_within(Events& events, Seconds time_limit);
  /// Returns the signal, as `Events::wait` does.
  int wait(Events& events);

  Reaper reaper_;
  Descriptor hostfile_;
  Output output_{{}, false};
  std::optional<Process> process_;
  StallTimer suspension_;
  StallTimer since_held_up_;
  /// Whether our own reader has not been slow within the time-out.
  bool reader_keeps_up_ = false;
};

}  // namespace muster::launcher
