#pragma once

#include <c10/core/Event.h>

#include <atomic>
#include <future>

#include "core/comm/device/backends.h"
#include "core/comm/device/sequence_check.h"
#include "core/comm/worker.h"

namespace muster::core::device {

/// Each thread that touches events must call this. It starts on device 0, and would make a context
/// there, which takes hundreds of MiB from that GPU for each rank.
void move_this_thread_to(c10::Device device);

/// A collective on its way through its group's side stream. See Note [Streams].
struct WorkItem {
  Call call;
  /// Holds the tensors.
  Collective op;
  c10::Event ready;
  /// Recorded once `is_launched` is set.
  c10::Event done;
  std::atomic<bool> is_launched = false;

  bool is_complete() const { return is_launched && done.query(); }
};

/// Notices a collective that does not finish, and finds out why. It needs a thread of its own,
/// because the others may be stuck inside the device's driver by then.
class Watchdog {
 public:
  Watchdog(Backends& backends, c10::Device device, const Rendezvous& rendezvous, int rank,
           Seconds timeout);

  /// Keeps the work item until it has landed.
  void watch(std::shared_ptr<WorkItem> item);
  /// Takes an error that was found elsewhere. Only the first counts, and aborts the back end.
  void raise(std::exception_ptr error);
  /// For a transport that is closed while collectives may be under way.
  void abort_and_stop();
  /// After an error, what the device has computed since means nothing.
  void throw_if_failed();
  /// The same for a thread of our own, which does not tell the program.
  void pass_on_failure();
  /// Whether the program has been thrown the error.
  bool has_thrown() const { return has_thrown_; }

 private:
  /// For an abort that does not return, while the program waits in the driver. No exception can
  /// reach it there, so the choice is between ending the process and a hang.
  void end_stuck_rank();
  void patrol(const std::stop_token& stop);
  /// Null if nothing is under way.
  std::shared_ptr<WorkItem> oldest_in_flight();
  /// Returns when it has landed, and else throws.
  void follow(const WorkItem& item, const std::stop_token& stop);
  /// The members that `positions_` does not show in the call. Throws if one will never make it.
  std::vector<int> find_absent(const Call& call) const;

  Backends& backends_;
  int rank_;
  Seconds timeout_;
  std::mutex mutex_;
  std::deque<std::shared_ptr<WorkItem>> items_;
  /// Set once.
  std::exception_ptr failure_;
  std::promise<void> aborted_;
  std::atomic<bool> has_thrown_ = false;

  // The store answers only while its host runs, so yet another thread asks it.
  SequenceCheck sequence_;
  std::vector<SequenceCheck::Position> positions_;
  Worker clerk_;
  std::jthread thread_;
};

}  // namespace muster::core::device
