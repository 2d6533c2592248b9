#pragma once

#include "base/network.h"
#include "base/settings.h"
#include "launcher/plan/hostfile.h"

namespace muster::launcher {

/// Where a job's ranks go.
struct Plan {
  /// With the process count, the machine count and the machine's rank filled in.
  Settings settings;
  std::vector<std::string> command;
  bool uses_mpirun = false;
  /// For mpirun, each with its share of the ranks. Empty: this machine.
  std::vector<Host> hosts;

  int ranks() const { return settings.num_processes.value(); }
  int machines() const { return settings.num_machines.value(); }
  int machine() const { return settings.machine_rank.value(); }
  Seconds timeout() const { return Seconds(settings.timeout_seconds); }
};

/// Fills in what was left open from the hostfile, Slurm's variables and the GPUs. Throws if the
/// settings describe no job that can start.
Plan make_plan(Settings given, std::vector<std::string> command);

/// The address at which the agents of all of the plan's hosts can reach this machine.
std::string address_for_agents(const Plan& plan);

}  // namespace muster::launcher
