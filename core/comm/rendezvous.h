#pragma once

#include <c10/util/intrusive_ptr.h>

#include <chrono>
#include <string>
#include <vector>

#include "core/comm/membership.h"

namespace c10d {
class Store;
}  // namespace c10d

namespace muster::core {

using Seconds = std::chrono::duration<double>;

/// When a rank finds that another has died, it waits this long before it fails too. That leaves no
/// doubt for the launcher about which failure came first.
inline constexpr std::chrono::milliseconds kBystanderDelay{300};

/// The ranks' first meeting, in c10d's `TCPStore`. Rank 0 may be serving the store, so keep this
/// until all ranks are known to have left the constructor.
class Rendezvous {
 public:
  /// Publishes `card` and waits for everyone else's.
  Rendezvous(const Membership& membership, const std::string& card, Seconds timeout);
  Rendezvous(const Rendezvous&) = delete;
  Rendezvous& operator=(const Rendezvous&) = delete;
  ~Rendezvous();

  /// By rank.
  const std::vector<std::string>& cards() const { return cards_; }

 private:
  c10::intrusive_ptr<c10d::Store> store_;
  std::vector<std::string> cards_;
};

}  // namespace muster::core
