#pragma once

#include <cstdint>

#include "core/comm/rendezvous.h"

namespace muster::core::device {

/// The ranks' record of their calls, in the store. The first rank to reach a call writes it down,
/// and no other launches it unless it has the same description. So ranks never exchange the wrong
/// data, and yet no host waits for another. Calls are numbered from 1.
class Ledger {
 public:
  struct Position {
    std::uint64_t calls = 0;
    bool has_left = false;
  };

  /// Each has a connection of its own, and is for one thread at a time.
  Ledger(const Rendezvous& rendezvous, int rank, int size);
  Ledger(const Ledger&) = delete;
  Ledger& operator=(const Ledger&) = delete;
  ~Ledger();

  /// Throws if another rank has entered something else under that number.
  void enter(std::uint64_t number, const std::string& description);
  /// This rank has made that many calls, and will make no more.
  void leave(std::uint64_t calls);
  /// Drops the entries of the calls up to this one, which must have finished.
  void forget_up_to(std::uint64_t number);
  /// By rank.
  std::vector<Position> positions();

 private:
  c10::intrusive_ptr<c10d::Store> store_;
  int rank_;
  int size_;
  std::uint64_t forgotten_ = 0;
};

}  // namespace muster::core::device
