#pragma once

#include <mpi.h>

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "base/seconds.h"
#include "core/comm/process_group.h"

namespace muster::core::mpi {

/// Throws unless the code is a success.
void check(int code, const std::string& call);

/// Messages between ranks, in rounds that time out. One thread at a time.
///
/// Collectives are built from these, and not taken from MPI. So a rank knows whom it waits for, and
/// sums have the same order and precision as in shared memory, for every type.
class Channel {
 public:
  Channel(MPI_Comm comm, const Members& world, Seconds timeout)
      : comm_(comm), world_(&world), members_(&world), timeout_(timeout) {}

  // These, and all peers, count within the group of the present operation.
  int rank() const { return members_->own; }
  int size() const { return members_->size(); }

  /// Starts an operation: waits for the members, and throws unless all gave the same description.
  void begin(const Members& members, const std::string& description);
  /// Tells the others that this rank makes no more calls. Returns true once all have said the same.
  bool leave(Seconds timeout);

  // Each adds to the present round. A span must be smaller than 2 GiB.
  void send(int peer, std::span<const std::byte> bytes);
  void receive(int peer, std::span<std::byte> bytes);
  void finish_round();
  /// Call it after an error. It withdraws the round's receives, so that a late message changes no
  /// memory. MPI cannot withdraw what is under way, so the round's buffers must still be kept.
  void cancel();

 private:
  void announce(const Members& members, const std::string& description);
  /// Throws if any member that has been heard from is in another operation.
  void require_same_operation() const;
  /// Returns false if the time ran out. `look` is called whenever a message is done, and throughout
  /// a long wait. It is told whether the wait is long.
  bool poll(Seconds timeout, const std::function<void(bool)>& look);
  [[noreturn]] void fail_waiting() const;
  std::string_view heard_from(int peer) const;

  MPI_Comm comm_;
  const Members* world_;
  const Members* members_;
  Seconds timeout_;
  std::string description_;
  /// What each rank has announced, in equal parts that end in zeros.
  std::vector<char> announcements_;
  std::vector<MPI_Request> requests_;
  struct Expected {
    int peer;
    bool is_receive;
  };
  /// By request.
  std::vector<Expected> tags_;
};

}  // namespace muster::core::mpi
