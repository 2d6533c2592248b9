#pragma once

#include <c10/util/intrusive_ptr.h>

#include <optional>
#include <string>
#include <vector>

#include "core/comm/membership.h"
#include "settings/network.h"

namespace c10d {
class Store;
}  // namespace c10d

namespace muster::core {

/// The ranks' first meeting, in c10d's `TCPStore`. Rank 0 may be serving the store, so keep this
/// until no rank can need it any more.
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
  /// A new connection to a part of the store that is this job's alone.
  c10::intrusive_ptr<c10d::Store> open_part(const std::string& name) const;

 private:
  /// See Note [A store that outlives its ranks].
  void ask_for_prefix(const Membership& membership, Seconds timeout);
  std::optional<std::string> look_up(const std::string& key) const;
  void answer_with_prefix(const std::string& key) const;
  void collect_cards(const Membership& membership, Seconds timeout);

  std::string prefix_;
  c10::intrusive_ptr<c10d::Store> store_;
  std::vector<std::string> cards_;
};

}  // namespace muster::core
