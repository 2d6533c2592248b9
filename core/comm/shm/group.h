#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/comm/rendezvous.h"
#include "core/comm/shm/segment.h"

namespace muster::core::shm {

/// The segments of all ranks, and the means to keep those ranks in step. One thread at a time.
class Group {
 public:
  /// The start of each segment is the group's own.
  static constexpr std::size_t kHeaderBytes = 4096;

  /// Meets the other ranks.
  Group(const Membership& membership, Seconds timeout);

  const Segment& segment(int rank) const { return segments_[static_cast<std::size_t>(rank)]; }

  /// Starts an operation: waits for all ranks, and throws unless all gave the same description.
  /// Returns the `offset` that each gave.
  std::vector<std::optional<std::size_t>> begin(std::string description,
                                                std::optional<std::size_t> offset);
  /// Waits for all ranks. What each wrote before is visible to all afterwards.
  void synchronise();

 private:
  struct Header;

  Header& header(int rank) const;
  bool has_arrived(int rank) const;
  void wait_for(int rank) const;
  [[noreturn]] void fail_disagreeing(std::size_t slot) const;

  int rank_;
  int size_;
  Seconds timeout_;
  std::vector<Segment> segments_;
  std::uint32_t arrivals_ = 0;
  std::uint64_t operations_ = 0;
  std::string description_;
};

}  // namespace muster::core::shm
