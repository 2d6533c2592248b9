#pragma once

#include "launcher/platform/events.h"
#include "launcher/rendezvous/link.h"

namespace muster::launcher {

/// Tells whether the process at the other end of a link still runs. TCP cannot, because the system
/// of one that is suspended goes on answering. One that has suspended the whole job is excused.
class Heartbeat {
 public:
  explicit Heartbeat(Seconds timeout);

  /// Takes each message that comes over the link.
  void hear(const Message& message, Link& link);
  /// Call it after each wait. Empty unless the other end has not answered for the time-out.
  std::string silence(Link& link, Events& events);

 private:
  Seconds limit_;
  StallTimer unanswered_;
  Clock::time_point next_ping_;
  bool awaits_answer_ = false;
  bool is_excused_ = false;
};

}  // namespace muster::launcher
