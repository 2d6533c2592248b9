#pragma once

#include "base/network.h"
#include "base/settings.h"
#include "launcher/plan/hostfile.h"

namespace muster::launcher {

/// Where a job's ranks go.
struct Plan {
  /// With the process count, the machine count and the machine's rank filled in. In an elastic
  /// job, the first is that of one machine.
  Settings settings;
  std::vector<std::string> command;
  bool uses_mpirun = false;
  /// For mpirun, each with its share of the ranks. Empty: this machine.
  std::vector<Host> hosts;

  /// In an elastic job, at its largest.
  int ranks() const {
    return settings.num_processes.value() * (settings.is_elastic() ? machines() : 1);
  }
  int machines() const { return settings.num_machines.value(); }
  int machine() const { return settings.machine_rank.value(); }
  Seconds timeout() const { return Seconds(settings.timeout_seconds); }

  /// What the ranks are told while that many machines take part.
  Settings settings_of_ranks(int machine_count) const;
  /// For an elastic job: the most of those that are there whose ranks fit its mesh. 0 if too few.
  int machines_to_use(int present) const;
};

/// Fills in what was left open from the hostfile, Slurm's variables and the GPUs. Throws if the
/// settings describe no job that can start.
Plan make_plan(Settings given, std::vector<std::string> command);

/// The address at which the agents of all of the plan's hosts can reach this machine.
std::string address_for_agents(const Plan& plan);

}  // namespace muster::launcher
