#pragma once

#include <functional>
#include <vector>

#include "core/comm/bytes.h"
#include "core/comm/tcp/sockets.h"

namespace muster::core::tcp {

/// Messages to the ranks of other machines, with the checks of all back ends: each call throws if a
/// peer has ended, is in another operation or takes too long. Ranks count in the job.
class Channel {
 public:
  Channel(int rank, const Address& here, const Secret& secret, Seconds timeout)
      : sockets_(rank, here, secret), rank_(rank), timeout_(timeout) {}

  int port() const { return sockets_.port(); }
  void connect(int peer, const Address& address) { sockets_.connect(peer, address); }

  /// Starts an operation.
  void announce(const std::vector<int>& peers, const std::string& description);
  /// Waits until they have announced the same. `neighbours` are known to have.
  void await_announcements(const std::vector<int>& peers, const std::vector<int>& neighbours);
  /// Tells them that this rank makes no more calls, and waits until they have no more to receive.
  void leave(const std::vector<int>& peers);

  // An empty message is not sent. A send returns once the bytes are queued.
  void send(int peer, std::span<const std::byte> bytes);
  void receive(int peer, Bytes bytes);

 private:
  /// Until a message of each is there. `look` is called meanwhile, with how long it has been.
  void await(const std::vector<int>& peers, const std::function<void(Seconds)>& look = {});
  void require_same_operation(const std::vector<int>& peers, const std::vector<int>& neighbours);
  void require_reachable(int peer) const;

  Sockets sockets_;
  int rank_;
  Seconds timeout_;
  std::string description_;
};

}  // namespace muster::core::tcp
