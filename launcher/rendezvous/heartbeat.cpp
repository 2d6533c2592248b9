#include "launcher/rendezvous/heartbeat.h"

#include <fmt/format.h>

namespace muster::launcher {

Heartbeat::Heartbeat(Seconds timeout)
    : limit_(std::max(timeout, Seconds(2))), unanswered_(limit_) {}

void Heartbeat::hear(const Message& message, Link& link) {
  if (std::holds_alternative<Ping>(message)) link.send(Pong{});
  if (std::holds_alternative<Pong>(message)) awaits_answer_ = false;
  if (const auto* relay = std::get_if<Relay>(&message)) {
    if (relay->signal == SIGSTOP || relay->signal == SIGCONT) {
      is_excused_ = relay->signal == SIGSTOP;
    }
  }
}

std::string Heartbeat::silence(Link& link, Events& events) {
  constexpr int kPingsPerLimit = 16;
  if (unanswered_.has_run_out(awaits_answer_ && !is_excused_)) {
    return fmt::format(
        "the muster process there has not answered for {} s; it is stuck, or suspended as by "
        "SIGSTOP",
        limit_.count());
  }
  // One at a time, so that they cannot pile up at an end that is suspended.
  if (!awaits_answer_ && Clock::now() >= next_ping_) {
    link.send(Ping{});
    awaits_answer_ = true;
    next_ping_ = from_now(limit_ / kPingsPerLimit);
  }
  events.wake_at(awaits_answer_ ? from_now(StallTimer::kRound) : next_ping_);
  return {};
}

}  // namespace muster::launcher
