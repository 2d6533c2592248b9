#pragma once

#include <map>

#include "launcher/messages.h"

namespace muster::launcher {

/// How one start of a job's ranks went. Only the first thing to go wrong counts as the cause.
class Verdict {
 public:
  void note_interrupt(int signal);
  /// Something other than a rank has failed.
  void note_fault(std::string text);
  /// Takes a report of the crew in that seat.
  void note(int seat, const Message& report);

  bool is_bad() const { return interrupt_ != 0 || !fault_.empty() || failed_seat_; }
  bool was_interrupted() const { return interrupt_ != 0; }
  bool has_ended(int seat) const { return endings_.contains(seat); }
  /// Whether a rank ran and failed, so that another start might go better.
  bool is_worth_retrying() const;
  Finish conclusion() const;

 private:
  /// With what the other crews add to it.
  std::optional<Failure> first_failure() const;

  int interrupt_ = 0;
  std::string fault_;
  std::optional<int> failed_seat_;
  std::map<int, Ended> endings_;
  bool someone_waits_ = false;
  std::optional<int> left_early_;
};

}  // namespace muster::launcher
