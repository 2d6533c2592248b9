#include "launcher/coordinator/participants.h"

#include <fmt/format.h>

#include <iostream>

#include "base/text.h"

namespace muster::launcher {

Hello introduce(const Plan& plan) {
  return {.version = MUSTER_VERSION,
          .job = plan.settings.rdzv_id,
          .participant = plan.machine(),
          .host = host_name(),
          .settings = print_settings(plan.settings),
          .command = plan.command};
}

Participants::Participants(const Plan& plan, std::string job)
    : own_(introduce(plan)),
      are_agents_(plan.uses_mpirun),
      count_(are_agents_ ? plan.ranks() : plan.machines()) {
  own_.job = std::move(job);
}

std::vector<int> Participants::vacant() const {
  std::vector<int> participants;
  for (int participant = are_agents_ ? 0 : 1; participant < count_; ++participant) {
    if (!taken_.contains(participant)) participants.push_back(participant);
  }
  return participants;
}

std::string Participants::name(const std::vector<int>& participants) const {
  return numbered(are_agents_ ? "rank" : "machine", participants);
}

void Participants::receive(Reception::Guest guest, bool has_started, RunResult& run_result) {
  const Hello& hello = guest.hello;
  std::string reason = why_foreign(own_, hello);
  const bool may_join = reason.empty() && !has_started;
  if (reason.empty()) reason = clash_with(hello);
  if (may_join && reason.empty()) {
    const int participant = hello.participant;
    taken_.emplace(participant, std::move(guest));
  } else if (may_join) {
    run_result.note_fault(reason);
    guest.link.send(Finish{1, fmt::format("muster: {}\n", reason)});
  } else {
    if (reason.empty()) reason = "it has started already";
    if (!has_started) {
      std::cerr << fmt::format("muster: turned away a launcher on {}: {}\n", printable(hello.host),
                               printable(reason));
    }
    turn_away(guest, reason);
  }
}

std::string Participants::clash_with(const Hello& guest) const {
  if (std::string reason = disagreement(own_, guest); !reason.empty()) return reason;
  if (guest.participant < 0 || guest.participant >= count_) {
    return fmt::format("there is no {}", name({guest.participant}));
  }
  const auto other = taken_.find(guest.participant);
  if (other == taken_.end() && (guest.participant != 0 || are_agents_)) return {};
  return fmt::format(
      "duplicate machine rank: the launchers on {} and {} both have --machine-rank {}",
      other == taken_.end() ? own_.host : other->second.hello.host, guest.host, guest.participant);
}

void Participants::tell_all(const Message& message, int except) {
  for (auto& [participant, guest] : taken_) {
    if (participant != except) guest.link.send(message);
  }
}

}  // namespace muster::launcher
