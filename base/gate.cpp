#include "base/gate.h"

#include <fcntl.h>

#include <utility>

namespace muster {

Gate::Gate(Descriptor listener, Secret secret, Seconds timeout)
    : listener_(std::move(listener)), secret_(std::move(secret)), timeout_(timeout) {
  ::fcntl(listener_.get(), F_SETFL, O_NONBLOCK);
}

std::vector<int> Gate::descriptors() const {
  std::vector<int> all = {listener_.get()};
  for (const Stranger& stranger : strangers_) all.push_back(stranger.connection.socket().get());
  return all;
}

Gate::Arrivals Gate::admit() {
  // A holder of the secret answers at once, so the oldest is the least likely to be one.
  constexpr std::size_t kMaxStrangers = 128;
  // One for each call, so that each is read many times before it can be pushed out.
  accept_one();
  Arrivals arrivals;
  strangers_.remove_if([&](Stranger& stranger) {
    Connection& connection = stranger.connection;
    if (connection.shake_hands()) {
      arrivals.trusted.push_back(std::move(connection));
      return true;
    }
    if (connection.fault() == Connection::Fault::kWrongSecret) {
      arrivals.refused.push_back(stranger.host);
    }
    return connection.fault() != Connection::Fault::kNone;
  });
  if (strangers_.size() > kMaxStrangers) strangers_.pop_front();
  return arrivals;
}

void Gate::accept_one() {
  Address peer;
  if (Descriptor socket = Address::accept(listener_, peer)) {
    strangers_.push_back(
        {Connection(std::move(socket), Connection::Role::kServer, secret_, timeout_), peer.host()});
  } else if (errno == EMFILE && !strangers_.empty()) {
    strangers_.pop_front();
  }
}

}  // namespace muster
