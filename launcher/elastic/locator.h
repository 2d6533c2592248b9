#pragma once

#include "launcher/elastic/lease.h"
#include "launcher/platform/events.h"
#include "launcher/rendezvous/link.h"

namespace muster::launcher {

/// How long a machine of an elastic job may be silent. The launchers notice before the ranks do.
inline Seconds silence_limit(const Plan& plan) {
  return std::min(Seconds(plan.settings.heartbeat_timeout_seconds), plan.timeout() / 3);
}

/// Finds an elastic job's coordinator, or that this launcher is to become it. See Note [Elastic
/// jobs].
class Locator {
 public:
  struct Term {
    Descriptor listener;
    LeaseRecord record;
    /// The name of the machine that led before, if this launcher has been its member.
    std::string predecessor{};
  };
  /// A trusted connection, a term that has been taken, the end for this launcher, or nothing yet.
  using Result = std::variant<std::monostate, Connection, Term, Finish>;

  Locator(const Plan& plan, const Secret& secret)
      : plan_(plan), secret_(secret), lease_(plan, secret) {}

  const Lease& lease() const { return lease_; }
  /// Call it after each wait, for as long as there is no link. `own` is the address of this
  /// process's coordinator, if it has one.
  Result search(Events& events, const std::optional<Address>& own);
  void note_welcome(const Welcome& welcome);
  /// The ranks have run since the last search.
  void note_start() { extra_wait_ = {}; }
  /// Whom it tried last, and what came of it.
  const std::string& last_try() const { return last_try_; }

 private:
  Result continue_handshake();
  void dial(const std::optional<Address>& own);
  bool try_dial(const std::string& host, int port);
  void watch_record();
  bool is_vacant() const;
  Result take_term();
  std::optional<Term> listen() const;

  const Plan& plan_;
  const Secret& secret_;
  Lease lease_;
  /// The latest term that it knows to be of this run of the job. 0: none.
  std::int64_t known_term_ = 0;
  /// Empty until it has been a member.
  std::string last_leader_;
  /// Its own, on the last connection.
  std::optional<Address> here_;

  std::optional<LeaseRecord> record_;
  Clock::time_point changed_at_;
  /// Whether the record's address has nobody listening.
  bool is_refused_ = false;
  /// Grows while no coordinator gets enough members, so that they do not take turns all the time.
  Seconds extra_wait_{0};

  std::optional<Connection> pending_;
  std::string place_;
  Clock::time_point next_try_;
  std::string last_try_;
};

}  // namespace muster::launcher
