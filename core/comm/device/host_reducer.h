#pragma once

#include <functional>

#include "core/comm/collective.h"
#include "core/comm/rendezvous.h"

namespace muster::core::device {

/// All-reduces a few values of the hosts through the store, so that no host waits for a device.
/// Each rank adds its values to one key, and the last to arrive publishes the result. So the
/// store's traffic grows only in proportion to the ranks.
class HostReducer {
 public:
  /// It has a connection of its own, and is for one thread at a time.
  HostReducer(const Rendezvous& rendezvous, int rank, int size);
  HostReducer(const HostReducer&) = delete;
  HostReducer& operator=(const HostReducer&) = delete;
  ~HostReducer();

  /// Returns once all ranks have called it, which must be with the same description. It has no
  /// time-out of its own, but calls `check` while it waits, which may throw.
  void all_reduce(const Collective& op, const std::function<void()>& check);

 private:
  void publish(const Collective& op);

  c10::intrusive_ptr<c10d::Store> store_;
  int rank_;
  int size_;
  std::int64_t rounds_ = 0;
};

}  // namespace muster::core::device
