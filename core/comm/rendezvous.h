#pragma once

#include <c10/util/intrusive_ptr.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "base/network.h"
#include "base/secret.h"
#include "core/comm/membership.h"

namespace c10d {
class Store;
}  // namespace c10d

namespace muster::core {

namespace store {
class Server;
}  // namespace store

/// The ranks' first meeting, in a store that demands the job's secret. Rank 0 serves it, so keep
/// this until no rank can need it any more.
class Rendezvous {
 public:
  /// Publishes `card` and waits for everyone else's. All ranks must name the same back end.
  Rendezvous(const Membership& membership, const std::string& backend, const std::string& card,
             Seconds timeout);
  Rendezvous(const Rendezvous&) = delete;
  Rendezvous& operator=(const Rendezvous&) = delete;
  ~Rendezvous();

  /// By rank.
  const std::vector<std::string>& cards() const { return cards_; }
  /// A new connection to a part of the store.
  c10::intrusive_ptr<c10d::Store> open_part(const std::string& name) const;

 private:
  void meet_at_the_port(const Membership& membership, const std::string& card);
  /// See Note [A store that outlives its ranks].
  void meet_through_torchrun(const Membership& membership, const std::string& card);
  void await_listener(const Membership& membership) const;
  /// Calls `beckon` for each rank that it waits for, again and again.
  void exchange_cards(const Membership& membership, const std::string& card,
                      const std::function<void(int)>& beckon);

  Seconds timeout_;
  Address address_;
  Secret secret_;
  std::unique_ptr<store::Server> server_;
  std::vector<std::string> cards_;
};

}  // namespace muster::core
