#pragma once

#include <algorithm>

#include "base/connection.h"
#include "launcher/rendezvous/messages.h"

namespace muster::launcher {

/// As MessagePack. Unlike JSON, that takes arguments and output that are not UTF-8.
std::string encode_message(const Message& message);
/// Empty unless it is one that a launcher can have sent.
std::optional<Message> decode_message(const std::string& bytes);

/// How long the other machine may be silent, in a job with that time-out.
inline Seconds link_timeout(Seconds timeout) { return std::min(timeout, Seconds(60)); }

/// For a handshake that has failed at `place`: the cause and the remedy. Empty if another try may
/// go better.
std::string why_refused(const Connection& connection, const std::string& place,
                        const Secret& secret);

/// A connection between two launchers.
class Link {
 public:
  explicit Link(Connection connection) : connection_(std::move(connection)) {}

  const Descriptor& socket() const { return connection_.socket(); }
  /// Does nothing if the link is lost.
  void send(const Message& message) { connection_.send(encode_message(message)); }
  /// The next message, if all of it has come. It never waits.
  std::optional<Message> receive();
  /// Once `receive` has nothing more: why no more will come. Empty while the link is good.
  const std::string& loss() const { return connection_.loss(); }

 private:
  Connection connection_;
};

}  // namespace muster::launcher
