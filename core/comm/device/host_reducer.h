#pragma once

#include <functional>

#include <map>
#include "core/comm/process_group.h"
#include "core/comm/rendezvous.h"

namespace muster::core::device {

/// All-reduces a few values of the hosts through the store, so that no host waits for a device.
/// Each rank adds its values to one key, and the last to arrive publishes the result. So the
/// store's traffic grows only in proportion to the ranks.
class HostReducer {
 public:
  /// It has a connection of its own, and is for one thread at a time.
  explicit HostReducer(const Rendezvous& rendezvous);
  HostReducer(const HostReducer&) = delete;
  HostReducer& operator=(const HostReducer&) = delete;
  ~HostReducer();

  /// Returns once all members have called it, which must be with the same description. It has no
  /// time-out of its own, but calls `check` while it waits, which may throw.
  void all_reduce(const Members& members, const Collective& op, const std::function<void()>& check);

 private:
  void publish(const Members& members, const Collective& op, std::int64_t round);

  c10::intrusive_ptr<c10d::Store> store_;
  /// By the name of the group.
  std::map<std::string, std::int64_t> rounds_;
};

}  // namespace muster::core::device
