#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/seconds.h"
#include "core/comm/process_group.h"
#include "core/comm/shm/segment.h"

namespace muster::core::shm {

/// The segments of a machine's ranks, and the means to keep any group of them in step. Each pair of
/// ranks counts its own meetings, so groups need no set-up. One thread at a time.
class Peers {
 public:
  /// `cards` has that of each rank's segment, and is empty for the ranks of other machines.
  Peers(int rank, Segment own, const std::vector<std::string>& cards, Seconds timeout);

  /// The start of each segment, up to here, is this class's own.
  std::size_t header_bytes() const;
  /// By rank in the job.
  const Segment& segment(int rank) const { return *segments_[static_cast<std::size_t>(rank)]; }
  const Segment& own() const { return segment(rank_); }
  int rank() const { return rank_; }

  /// Starts an operation: waits for the members, and throws unless all gave the same description.
  /// Returns the `offset` that each gave.
  std::vector<std::optional<std::size_t>> begin(const Members& members, std::string description,
                                                std::optional<std::size_t> offset);
  /// Waits for the operation's members. What each wrote before is visible to all afterwards.
  void synchronise();

 private:
  struct Announcement;
  struct Link;

  /// What `from` tells `to`. It lies in the segment of the former.
  Link& link(int from, int to) const;
  /// For the present operation.
  Announcement& announcement(int from, int to) const;
  bool has_arrived(int peer) const;
  void wait_for(int peer) const;
  /// Throws if any member that has arrived is in another operation.
  void require_same_operation() const;

  int rank_;
  int local_size_ = 1;
  Seconds timeout_;
  std::vector<std::unique_ptr<Segment>> segments_;
  /// By rank: how many operations it has had in common with this one.
  std::vector<std::uint64_t> operations_;
  // Of the present operation.
  const Members* members_ = nullptr;
  std::string description_;
};

}  // namespace muster::core::shm
