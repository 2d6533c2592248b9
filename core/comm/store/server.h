#pragma once

#include <list>
#include <map>
#include <thread>

#include "base/gate.h"
#include "core/comm/store/protocol.h"

namespace muster::core::store {

/// Serves the holders of a secret, on a thread of its own, until it is destroyed.
class Server {
 public:
  /// Port 0 takes any free one.
  Server(const Address& address, const Secret& secret, Seconds timeout);
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  ~Server();

  int port() const { return port_; }

 private:
  /// Waits for something to do, and does it. Returns false when it is time to stop.
  bool serve();
  void hear(Connection& client);
  /// Returns the reply, if there is to be one.
  std::optional<std::string> carry_out(Request request);

  Gate gate_;
  int port_;
  std::list<Connection> clients_;
  std::map<std::string, Bytes> values_;
  Descriptor stop_;
  std::jthread thread_;
};

}  // namespace muster::core::store
