#pragma once

#include <list>
#include <vector>

#include "base/connection.h"
#include "base/network.h"

namespace muster {

/// A port that lets in only the holders of a secret. It waits for nobody, and keeps few others. A
/// client that they have pushed out before it was trusted must connect again.
class Gate {
 public:
  struct Arrivals {
    std::vector<Connection> trusted;
    /// The addresses of those that had another secret.
    std::vector<std::string> refused;
  };

  /// Takes a socket that is listening. `timeout` is that of the connections.
  Gate(Descriptor listener, Secret secret, Seconds timeout);

  Address address() const { return Address::local_end(listener_); }
  /// Call `admit` when one of these can be read.
  std::vector<int> descriptors() const;
  Arrivals admit();

 private:
  struct Stranger {
    Connection connection;
    std::string host;
  };

  void accept_one();

  Descriptor listener_;
  Secret secret_;
  Seconds timeout_;
  /// Oldest first.
  std::list<Stranger> strangers_;
};

}  // namespace muster
