#pragma once

#include <deque>
#include <map>
#include <span>
#include <string>
#include <thread>
#include <zmq.hpp>

#include "base/network.h"
#include "base/secret.h"

namespace muster::core::tcp {

/// This rank's ZeroMQ sockets. Each pair of ranks has a connection in each direction, which CURVE
/// encrypts, with a key that only the holders of the secret have. A connection that breaks is not
/// made again, so no message is lost unnoticed. Ranks count in the job. One thread at a time.
class Sockets {
 public:
  enum class State : std::uint8_t { kOpen, kUnreachable, kClosed };

  /// Listens at a free port of that address.
  Sockets(int rank, const Address& here, const Secret& secret);
  Sockets(const Sockets&) = delete;
  Sockets& operator=(const Sockets&) = delete;
  ~Sockets();

  int port() const;
  void connect(int peer, const Address& address);
  const std::string& endpoint(int peer) const { return peers_.at(peer).endpoint; }

  /// Queues a copy. False if the peer's queue is full, or gone.
  bool try_send(int peer, std::span<const std::byte> bytes);
  /// Takes in what has come. If nothing has, it waits that long for it.
  void poll(std::chrono::milliseconds longest);
  /// What `poll` has taken in from that peer, oldest first.
  std::deque<zmq::message_t>& inbox(int peer) { return peers_.at(peer).inbox; }
  State state(int peer) const { return peers_.at(peer).state; }
  /// Makes the destructor wait a moment for what is queued to go out.
  void flush_on_close();

 private:
  struct Peer {
    std::string endpoint;
    State state = State::kOpen;
    std::deque<zmq::message_t> inbox;
  };

  void note_loss(const zmq::message_t& event, std::string_view endpoint);

  zmq::context_t context_;
  zmq::socket_t in_{context_, zmq::socket_type::router};
  zmq::socket_t out_{context_, zmq::socket_type::router};
  zmq::socket_t losses_{context_, zmq::socket_type::pair};
  std::map<int, Peer> peers_;
  /// Checks the key of each who connects, also while the rank computes.
  std::jthread authenticator_;
};

}  // namespace muster::core::tcp
