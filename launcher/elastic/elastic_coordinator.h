#pragma once

#include <list>
#include <set>

#include "launcher/coordinator/run_result.h"
#include "launcher/elastic/locator.h"
#include "launcher/rendezvous/heartbeat.h"
#include "launcher/rendezvous/reception.h"

namespace muster::launcher {

/// Leads an elastic job for one term. The member in its own process connects like any other, as
/// participant 0. See Note [Elastic jobs].
class ElasticCoordinator {
 public:
  /// It gives up if it has not had enough members by `deadline`.
  ElasticCoordinator(const Plan& plan, const Secret& secret, const Lease& lease, Locator::Term term,
                     Clock::time_point deadline);

  const Address& address() const { return address_; }
  /// Call it after each wait.
  void update(Events& events);
  /// Whether ranks are running.
  bool is_supervising() const { return attempt_.has_value(); }
  /// The job has ended, or another leads it.
  bool has_ended() const { return has_ended_; }

 private:
  struct Member {
    Reception::Guest guest;
    Heartbeat heartbeat;
    /// Its place in the present attempt.
    std::optional<int> machine;
    bool is_leaving = false;
    /// Whether its ranks have ever taken a step.
    bool is_proven = false;
  };

  /// One start of the ranks.
  struct Attempt {
    int machines = 0;
    /// Held for rank 0.
    Descriptor store_port;
    RunResult result;
    /// Those whose ranks have yet to end.
    std::set<int> running;
    bool is_regrouping = false;
    /// Whether some ranks have ended before their work was done, without failing.
    bool was_cut_short = false;
    bool has_yielded = false;
    bool has_stepped = false;
    bool has_lost_machine = false;
    /// Set once the ranks have been told to end.
    std::optional<Clock::time_point> give_up_at;
  };

  void renew_lease();
  void admit(Reception::Guest guest);
  /// Returns false if it is gone.
  bool hear(Member& member, Events& events);
  void take_report(Member& member, const Message& report);
  void note_loss(const Member& member, const std::string& cause);
  void relay(int signal, const Member& from);

  void meet(Events& events);
  std::string shortfall() const;
  void start(int machines);
  void supervise(Attempt& attempt, Events& events);
  void regroup(const std::string& cause);
  void wind_up(Attempt& attempt, Seconds grace);
  void conclude(const Attempt& attempt);
  /// Returns whether the failure is put down to machines that have just come.
  bool blame_newcomers(const Attempt& attempt, const Finish& outcome);
  void finish(const Finish& finish);

  /// Those that could run ranks, this machine first. None while that is not among them.
  std::vector<Member*> candidates();
  int machines_to_use() { return plan_.machines_to_use(static_cast<int>(candidates().size())); }
  void say(const std::string& text);
  void tell_running(const Message& message);

  const Plan& plan_;
  const Lease& lease_;
  Hello own_;
  LeaseRecord record_;
  Reception reception_;
  Address address_;
  /// Oldest first.
  std::list<Member> members_;
  /// The names of the machines that have gone, and not come back.
  std::set<std::string> missing_;
  std::optional<Attempt> attempt_;
  bool was_interrupted_ = false;
  /// By SIGUSR1.
  bool is_asked_to_stop_ = false;
  int failures_with_newcomers_ = 0;
  bool has_ended_ = false;

  Clock::time_point next_beat_;
  /// Until then it waits for more machines, though it has enough.
  Clock::time_point last_call_;
  Clock::time_point deadline_;
  Reminder reminder_;
};

}  // namespace muster::launcher
