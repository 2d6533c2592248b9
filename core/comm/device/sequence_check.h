#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <unordered_map>

#include "core/comm/process_group.h"
#include "core/comm/rendezvous.h"

// Note [The sequence check]
// Hosts run ahead of their devices, so they cannot meet to compare each call. But training repeats
// itself, and the members of a group have the same history, so all expect the same call next.
// - A rank launches the expected call at once, with no word to the store.
// - Where nothing is expected, the first rank writes its call into the store, and the others
//   launch theirs only if it is the same.
// - A rank that has another call than the expected one waits until all have written theirs. If some
//   have launched the expected one, that never finishes, and the watchdogs show both calls.
// So no two ranks ever launch different calls, and a step that repeats costs the store nothing.
namespace muster::core::device {

/// What followed the last few calls of a group when they were last seen.
class CallHistory {
 public:
  enum class Match : std::uint8_t { kExpected, kNew, kUnexpected };

  Match add(const std::string& description);

 private:
  std::array<std::uint64_t, 4> recent_{};
  std::unordered_map<std::uint64_t, std::uint64_t> successors_;
};

/// By the name of each group, how many calls a rank has made in it.
using CallCounts = std::map<std::string, std::uint64_t>;

/// One call of a group.
struct Call {
  const Members* members = nullptr;
  std::string description;
  /// Up to and including this one.
  CallCounts counts;
  CallHistory::Match match = CallHistory::Match::kNew;

  /// Within its group, from 1.
  std::uint64_t number() const { return counts.at(members->name); }
};

/// The store's side of Note [The sequence check]. Each has a connection of its own, and is for one
/// thread at a time.
class SequenceCheck {
 public:
  /// Where a rank was when it last had to wait for long, or when it left.
  struct Position {
    CallCounts counts;
    bool has_left = false;
    // Of the call that it waited for.
    std::string group;
    std::vector<int> ranks;
    std::string description;

    std::uint64_t calls_in(const std::string& name) const {
      const auto found = counts.find(name);
      return found != counts.end() ? found->second : 0;
    }
  };

  SequenceCheck(const Rendezvous& rendezvous, int rank);
  SequenceCheck(const SequenceCheck&) = delete;
  SequenceCheck& operator=(const SequenceCheck&) = delete;
  ~SequenceCheck();

  /// Returns when the call may be launched, and throws if another rank has made a different one. It
  /// has no time-out of its own, but calls `poll` while it waits, which may throw.
  void enter(const Call& call, const std::function<void()>& poll);
  /// Drops the entries of a call that has finished.
  void forget(const Call& call);

  /// Tells the others that this rank waits for the call, and returns where its members are.
  std::vector<Position> compare_positions(const Call& call);
  /// This rank will make no more calls.
  void leave(const CallCounts& counts);
  /// How many have said so.
  int count_left();

 private:
  void publish(const Position& position);

  c10::intrusive_ptr<c10d::Store> store_;
  int rank_;
};

}  // namespace muster::core::device
