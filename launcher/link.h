#pragma once

#include "launcher/messages.h"
#include "settings/network.h"

namespace muster::launcher {

/// A connection between two launchers.
class Link {
 public:
  /// The link counts as lost when the other machine has been silent for `timeout`, or for a minute
  /// if that is less. Its system does the answering, so a launcher that is suspended is not lost.
  Link(Descriptor socket, Seconds timeout);

  const Descriptor& socket() const { return socket_; }
  /// Does nothing if the link is lost.
  void send(const Message& message);
  /// The next message, if all of it has come. It never waits.
  std::optional<Message> receive();
  /// Once `receive` has nothing more: why no more will come. Empty while the link is good.
  const std::string& loss() const { return loss_; }

 private:
  void read_available();
  void lose(std::string cause);

  Descriptor socket_;
  std::string received_;
  std::string loss_;
};

}  // namespace muster::launcher
