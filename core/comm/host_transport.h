#pragma once

#include "core/comm/transport.h"
#include "core/comm/worker.h"

namespace muster::core {

inline constexpr const char* kMeetingCall = "meeting the other ranks";

/// A back end for CPU ranks. Its collectives run in order on a worker thread, so that they progress
/// while the rank computes.
class HostTransport : public Transport {
 public:
  HostTransport(int rank, int size) : Transport(rank, size, c10::kCPU) {}

  Work start(const Members& members, Collective op) final {
    if (may_overlap()) return Work(worker_->start(task_for(members, std::move(op))));
    run(members, std::move(op));
    return {};
  }
  void run(const Members& members, Collective op) final {
    const Traced traced(Activity::kWaiting, kWaitingName);
    worker_->run(task_for(members, std::move(op)));
  }

 protected:
  /// Does one collective, and returns when it is complete.
  virtual void exchange(const Members& members, const Collective& op) = 0;
  /// If not, each collective is done on the thread that starts it.
  virtual bool may_overlap() const { return true; }

  Worker& worker() { return *worker_; }
  /// For the destructor of the final class, whose members a task may be using.
  void stop_worker() { worker_.reset(); }

 private:
  std::function<void()> task_for(const Members& members, Collective op) {
    return [this, &members, op = std::move(op)] {
      if (op.prelude) op.prelude();
      exchange(members, op);
    };
  }

  std::unique_ptr<Worker> worker_ = std::make_unique<Worker>();
};

}  // namespace muster::core
