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

/// Where this rank reaches rank 0.
Address meeting_place(const Membership& membership);
/// What the ranks prove to each other.
Secret job_secret(const Membership& membership);

/// The ranks' first meeting, in a store that demands the job's secret. Rank 0 serves it, so keep
/// this until no rank can need it any more.
class Rendezvous {
 public:
  /// Takes the cards of all ranks, and returns what all are to know. What it throws reaches all.
  using Summarise = std::function<std::vector<std::string>(std::vector<std::string>)>;

  /// Hands in `card` and waits for all ranks, which must name the same back end. Only rank 0 reads
  /// the cards, so that the store's traffic grows with the ranks and not with their square.
  Rendezvous(const Membership& membership, const std::string& backend, const std::string& card,
             const Summarise& summarise, Seconds timeout);
  Rendezvous(const Rendezvous&) = delete;
  Rendezvous& operator=(const Rendezvous&) = delete;
  ~Rendezvous();

  const std::vector<std::string>& summary() const { return summary_; }
  /// A new connection to a part of the store.
  c10::intrusive_ptr<c10d::Store> open_part(const std::string& name) const;

  /// Frees the port.
  void stop_serving();

 private:
  /// To be called for each rank that rank 0 waits for, again and again.
  using Beckon = std::function<void(int)>;

  Beckon meet_at_the_port(const Membership& membership);
  /// See Note [A store that outlives its ranks].
  Beckon meet_through_torchrun(const Membership& membership);
  void await_listener(const Membership& membership) const;

  Seconds timeout_;
  Address address_;
  Secret secret_;
  std::unique_ptr<store::Server> server_;
  std::vector<std::string> summary_;
};

}  // namespace muster::core
