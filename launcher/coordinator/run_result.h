#pragma once

#include <map>

#include "launcher/rendezvous/messages.h"

namespace muster::launcher {

/// How one start of a job's ranks went. Only the first thing to go wrong counts as the cause.
class RunResult {
 public:
  void note_interrupt(int signal);
  /// Something other than a rank has failed.
  void note_fault(std::string text);
  /// Takes a report of the worker group of that participant.
  void note(int participant, const Message& report);

  bool is_bad() const { return interrupt_ != 0 || !fault_.empty() || failed_participant_; }
  bool was_interrupted() const { return interrupt_ != 0; }
  bool has_ended(int participant) const { return endings_.contains(participant); }
  /// Whether a rank ran and failed, so that another start might go better.
  bool is_worth_retrying() const;
  bool has_stalled() const { return has_stalled_; }
  bool has_arrived() const { return someone_waits_; }
  Finish conclusion() const;

 private:
  /// With what the other worker groups add to it.
  std::optional<Failure> first_failure() const;

  int interrupt_ = 0;
  std::string fault_;
  std::optional<int> failed_participant_;
  std::map<int, Ended> endings_;
  bool has_stalled_ = false;
  bool someone_waits_ = false;
  std::optional<int> left_early_;
};

}  // namespace muster::launcher
