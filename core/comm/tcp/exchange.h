#pragma once

#include "core/comm/shm/peers.h"
#include "core/comm/tcp/channel.h"

namespace muster::core::tcp {

/// How the members of a group lie on the machines.
struct Topology {
  /// `machine_of_rank` has a number for each rank of the job.
  Topology(const Members& members, const std::vector<int>& machine_of_rank);

  /// The member on that machine that deals with the network for `member`. On its own machine, that
  /// is the member itself.
  int delegate(std::size_t machine, int member) const {
    return machines[machine][local_index[member] % machines[machine].size()];
  }

  // Ranks count within the group in these.
  std::vector<std::vector<int>> machines;
  std::vector<std::size_t> machine_of;
  std::vector<std::size_t> local_index;
  /// This rank's machine.
  std::size_t home = 0;

  // And in the job in these.
  Members local;
  std::vector<int> remote;
};

/// The staging area that each rank of a job of that size needs.
std::size_t staging_bytes(int ranks);

/// Starts an operation: waits for the members, and throws unless all gave the same description.
void begin(Channel& channel, shm::Peers& peers, const Topology& topology,
           const std::string& description);

/// Carries out this rank's part of a collective among several machines. It calls no LibTorch
/// operator.
void exchange(Channel& channel, shm::Peers& peers, const Members& members, const Topology& topology,
              const Collective& op);

}  // namespace muster::core::tcp
