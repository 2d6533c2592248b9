#pragma once

#include "launcher/events.h"
#include "launcher/plan.h"
#include "launcher/process.h"
#include "settings/secret.h"

namespace muster::launcher {

/// What mpirun starts in place of each rank: `muster mpirun-agent HOST PORT JOB`.
inline constexpr const char* kAgentCommand = "mpirun-agent";

/// The address at which the agents of all of the plan's hosts can reach this machine.
std::string address_for_agents(const Plan& plan);

/// The one of the MPI that the runtime is linked with, and else whichever is on the PATH.
std::optional<std::string> find_mpirun();

/// How mpirun is started for a plan whose launcher waits at that address.
ProcessSpec mpirun_spec(const Plan& plan, const std::string& leader_host,
                        const std::string& leader_port, const std::string& job);

/// One run of mpirun. It only places the agents; they start and supervise the ranks.
class Mpirun {
 public:
  Mpirun(const Plan& plan, const std::string& leader_host, int leader_port, const std::string& job,
         const Secret& secret);

  std::optional<Ending> ending() const { return process_.ending(); }
  /// Waits for it to pass on the last output and to clean up. After `patience`, it is ended.
  void finish(Events& events, Seconds patience);

 private:
  Process process_;
};

}  // namespace muster::launcher
