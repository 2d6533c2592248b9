#pragma once

#include <list>

#include "launcher/events.h"
#include "launcher/link.h"

namespace muster::launcher {

/// The leader's port. It sorts those who say hello from whatever else connects, and never lets the
/// latter hold up the job.
class Reception {
 public:
  struct Guest {
    Link link;
    Hello hello;
  };

  /// Takes a socket that is listening.
  Reception(Descriptor listener, Seconds timeout);

  Address address() const { return Address::local_end(listener_); }
  void watch(Events& events) const;
  /// Those that have said hello since the last call.
  std::vector<Guest> take_guests();

 private:
  Descriptor listener_;
  Seconds timeout_;
  /// Oldest first.
  std::list<Link> silent_;
};

/// Why a guest cannot join the job of the launcher that would say `own`. Empty if it can.
std::string disagreement(const Hello& own, const Hello& guest);

}  // namespace muster::launcher
