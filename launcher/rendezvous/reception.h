#pragma once

#include <list>
#include <set>

#include "base/gate.h"
#include "launcher/platform/events.h"
#include "launcher/rendezvous/link.h"

namespace muster::launcher {

/// The coordinator's port. It sorts those who hold the secret and say hello from whatever else
/// connects, and never lets the latter hold up the job.
class Reception {
 public:
  struct Guest {
    Link link;
    Hello hello;
  };

  /// Takes a socket that is listening.
  Reception(Descriptor listener, const Secret& secret, Seconds timeout);

  Address address() const { return gate_.address(); }
  void watch(Events& events) const;
  /// Those that have said hello since the last call.
  std::vector<Guest> take_guests();
  /// For the user: a line for each of the first few addresses that have had another secret since
  /// the last call.
  std::string take_refusals() { return std::exchange(refusals_, {}); }

 private:
  Gate gate_;
  /// They hold the secret, and have yet to say hello.
  std::list<Link> silent_;
  std::string secret_file_;
  std::set<std::string> refused_;
  std::string refusals_;
};

/// Empty for a guest of this job: one with its name, or if it has none, with its very command.
std::string why_foreign(const Hello& own, const Hello& guest);
/// Sends a guest of another job away.
void turn_away(Reception::Guest& guest, const std::string& reason);
/// Why a guest cannot join the job of the launcher that would say `own`. Empty if it can.
std::string disagreement(const Hello& own, const Hello& guest);

}  // namespace muster::launcher
