#include "launcher/elastic/elastic_coordinator.h"

#include <fmt/ranges.h>

#include "base/elastic.h"
#include "launcher/agent/worker_group.h"
#include "launcher/coordinator/participants.h"

namespace muster::launcher {
namespace {

constexpr Seconds kBetweenBeats{0.15};
// Machines that come together are started together: at the job's start, and later.
constexpr Seconds kFirstLastCall{2};
constexpr Seconds kLastCall{0.3};

std::string some_of(const std::vector<std::string>& names) {
  constexpr std::size_t kMaxListed = 8;
  const std::span listed(names.data(), std::min(names.size(), kMaxListed));
  return fmt::format("{}{}", fmt::join(listed, ", "), listed.size() < names.size() ? ", ..." : "");
}

std::string count_of(int count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

}  // namespace

ElasticCoordinator::ElasticCoordinator(const Plan& plan, const Secret& secret, const Lease& lease,
                                       Locator::Term term, Clock::time_point deadline)
    : plan_(plan),
      lease_(lease),
      own_(introduce(plan)),
      record_(std::move(term.record)),
      reception_(std::move(term.listener), secret, silence_limit(plan)),
      address_(Address::resolve(record_.host, record_.port)),
      deadline_(deadline) {
  if (!term.predecessor.empty()) missing_.insert(term.predecessor);
}

void ElasticCoordinator::update(Events& events) {
  if (Clock::now() >= next_beat_) renew_lease();
  if (has_ended_) return;
  for (Reception::Guest& guest : reception_.take_guests()) admit(std::move(guest));
  for (auto member = members_.begin(); member != members_.end();) {
    member = hear(*member, events) ? std::next(member) : members_.erase(member);
  }
  if (const std::string lines = reception_.take_refusals();
      !lines.empty() && !candidates().empty()) {
    candidates().front()->guest.link.send(Warning{lines});
  }
  if (attempt_) supervise(*attempt_, events);
  if (attempt_ && attempt_->running.empty()) conclude(*std::exchange(attempt_, std::nullopt));
  if (!attempt_ && !has_ended_) meet(events);

  reception_.watch(events);
  for (const Member& member : members_) events.wake_for(member.guest.link.socket().get());
  events.wake_at(next_beat_);
}

// With too few members it lets its lease lapse: the others may be enough, and unable to reach it.
void ElasticCoordinator::renew_lease() {
  next_beat_ = from_now(kBetweenBeats);
  has_ended_ = has_ended_ || lease_.has_term_after(record_.term);
  if (has_ended_ || (!attempt_ && machines_to_use() == 0)) return;
  ++record_.beats;
  lease_.write(record_);
}

void ElasticCoordinator::admit(Reception::Guest guest) {
  const std::string host = guest.hello.host;
  std::string reason = why_foreign(own_, guest.hello);
  if (!reason.empty()) {
    turn_away(guest, reason);
  } else if (reason = disagreement(own_, guest.hello); !reason.empty()) {
    guest.link.send(Finish{1, fmt::format("muster: {}\n", reason)});
  }
  if (!reason.empty()) {
    say(fmt::format("turned away a launcher on {}: {}", host, reason));
    return;
  }
  guest.link.send(Welcome{lease_.job(), record_.term, own_.host});
  if (attempt_) guest.link.send(Spare{});
  members_.push_back({std::move(guest), Heartbeat(silence_limit(plan_))});
  missing_.erase(host);
  last_call_ = from_now(record_.starts == 0 ? kFirstLastCall : kLastCall);
  if (attempt_ && machines_to_use() <= attempt_->machines) say(host + " has come, and stands by");
}

bool ElasticCoordinator::hear(Member& member, Events& events) {
  Link& link = member.guest.link;
  while (const auto message = link.receive()) {
    member.heartbeat.hear(*message, link);
    if (const auto* passed = std::get_if<Relay>(&*message)) {
      relay(passed->signal, member);
    } else {
      take_report(member, *message);
    }
  }
  std::string loss = link.loss().empty() ? member.heartbeat.silence(link, events) : link.loss();
  if (loss.empty() && attempt_ && attempt_->running.contains(member.machine.value_or(-1)) &&
      Clock::now() >= attempt_->give_up_at.value_or(Clock::time_point::max())) {
    loss = "its ranks do not end";
  }
  if (!loss.empty()) note_loss(member, loss);
  return loss.empty();
}

void ElasticCoordinator::take_report(Member& member, const Message& report) {
  const bool leaves = std::holds_alternative<Leaving>(report);
  member.is_leaving |= leaves;
  if (!attempt_ || !member.machine) return;
  if (leaves) regroup(member.guest.hello.host + " is leaving");
  Attempt& attempt = attempt_.value();
  attempt.result.note(member.machine.value(), report);
  const auto* ended = std::get_if<Ended>(&report);
  if (ended == nullptr) return;
  attempt.running.erase(member.machine.value());
  member.is_proven |= ended->has_stepped;
  attempt.has_stepped |= ended->has_stepped;
  attempt.has_yielded |= ended->has_yielded;
  attempt.was_cut_short |= ended->has_yielded || !ended->stopped.empty();
  // The others would wait for its ranks in vain.
  if (member.is_leaving && !ended->has_yielded && !ended->stopped.empty()) {
    wind_up(attempt, Seconds(plan_.settings.grace_period_seconds));
  }
}

void ElasticCoordinator::note_loss(const Member& member, const std::string& cause) {
  const std::string& host = member.guest.hello.host;
  missing_.insert(host);
  if (!attempt_ || !member.machine) return;
  Attempt& attempt = *attempt_;
  const bool was_running = attempt.running.erase(*member.machine) > 0;
  // Its ranks may have been the first to go.
  if (!was_running && !attempt.result.is_bad()) return;
  attempt.has_lost_machine = true;
  if (was_interrupted_) return;
  say(fmt::format("lost machine {} on {}: {}", *member.machine, host, cause));
  // Without its ranks, the others can save nothing.
  wind_up(attempt, kGraceAfterFailure);
  tell_running(Relay{SIGKILL});
}

void ElasticCoordinator::relay(int signal, const Member& from) {
  for (Member& member : members_) {
    if (&member != &from && member.machine) member.guest.link.send(Relay{signal});
  }
  is_asked_to_stop_ |= signal == SIGUSR1;
  if (is_asked_to_stop_ && !attempt_) finish({128 + SIGUSR1, interruption_report(SIGUSR1)});
  if (!is_interrupt(signal)) return;
  was_interrupted_ = true;
  if (!attempt_) {
    finish({128 + signal, interruption_report(signal)});
    return;
  }
  attempt_->result.note_interrupt(signal);
  attempt_->give_up_at = from_now(Seconds(plan_.settings.grace_period_seconds) + kReportingTime);
}

void ElasticCoordinator::meet(Events& events) {
  const int machines = machines_to_use();
  if (machines > 0) {
    const bool is_full = machines == plan_.machines_to_use(plan_.machines());
    if (is_full || Clock::now() >= last_call_) start(machines);
    events.wake_at(last_call_ > Clock::now() ? last_call_ : next_beat_);
  } else if (!candidates().empty() && Clock::now() >= deadline_) {
    // The record stays as it is, since the others may be enough by themselves.
    const Finish finish{1,
                        fmt::format("muster: gave up after {} s of waiting for {}. Check that they "
                                    "were started and can reach it, or raise --timeout\n",
                                    plan_.timeout().count(), shortfall())};
    for (Member& member : members_) member.guest.link.send(finish);
    has_ended_ = true;
  } else if (!candidates().empty() && reminder_.is_due()) {
    say("waiting for " + shortfall());
  }
}

std::string ElasticCoordinator::shortfall() const {
  std::vector<std::string> present;
  for (const Member& member : members_) {
    if (!member.is_leaving) present.push_back(member.guest.hello.host);
  }
  int more = 1;
  while (plan_.machines_to_use(static_cast<int>(present.size()) + more) == 0) ++more;
  const std::string lost =
      missing_.empty() ? "" : "; lost: " + some_of({missing_.begin(), missing_.end()});
  return fmt::format("{} at {} port {} (here: {}{})", count_of(more, "more machine"), record_.host,
                     record_.port, some_of(present), lost);
}

void ElasticCoordinator::start(int machines) {
  const elastic::Generation generation{lease_.job(), record_.term, record_.starts++};
  renew_lease();
  if (has_ended_) return;
  Attempt& attempt = attempt_.emplace(
      Attempt{.machines = machines, .store_port = reception_.address().with_port(0).bind()});
  const int ranks = plan_.settings.num_processes.value();
  Start start{.ranks = ranks,
              .local_size = ranks,
              .machines = machines,
              .store_host = record_.host,
              .store_port = Address::local_end(attempt.store_port).port(),
              .run_id = "muster-" + generation.job,
              .restarts = generation.restarts,
              .generation = generation.text()};
  const std::vector<Member*> ready = candidates();
  std::vector<std::string> hosts;
  hosts.reserve(machines);
  for (int machine = 0; machine < machines; ++machine) {
    hosts.push_back(ready[machine]->guest.hello.host);
  }
  say(fmt::format("starting {} on {}: {}", count_of(machines * ranks, "rank"),
                  count_of(machines, "machine"), some_of(hosts)));
  for (Member* member : ready) {
    if (start.machine == machines) {
      member->guest.link.send(Spare{});
      continue;
    }
    member->machine = start.machine;
    attempt.running.insert(start.machine);
    member->guest.link.send(start);
    start.first_rank += ranks;
    ++start.machine;
  }
}

void ElasticCoordinator::supervise(Attempt& attempt, Events& events) {
  if (attempt.result.is_bad() && !attempt.give_up_at) wind_up(attempt, kGraceAfterFailure);
  // Once some ranks have ended, the job is at its end too.
  if (attempt.give_up_at || attempt.is_regrouping ||
      std::ssize(attempt.running) < attempt.machines || machines_to_use() <= attempt.machines) {
    return;
  }
  if (Clock::now() >= last_call_) {
    regroup(fmt::format("there are now {}", count_of(machines_to_use(), "machine")));
  } else {
    events.wake_at(last_call_);
  }
}

// Ranks that have no Accelerator, or none yet, know of no steps. They get a signal.
void ElasticCoordinator::regroup(const std::string& cause) {
  Attempt& attempt = attempt_.value();
  if (std::exchange(attempt.is_regrouping, true) || attempt.give_up_at) return;
  const bool has_steps = attempt.result.has_arrived();
  say(cause + (has_steps ? "; the ranks start again once the program has saved and stopped"
                         : "; stopping the ranks to start them again"));
  tell_running(has_steps ? Message(Regroup{}) : Relay{SIGTERM});
}

void ElasticCoordinator::wind_up(Attempt& attempt, Seconds grace) {
  if (!attempt.give_up_at) attempt.give_up_at = from_now(grace + kReportingTime);
  tell_running(Abort{});
}

// Only failures of the ranks' own use up --max-restarts.
void ElasticCoordinator::conclude(const Attempt& attempt) {
  const RunResult& result = attempt.result;
  const Finish outcome = result.conclusion();
  const bool was_told_to_end = was_interrupted_ || is_asked_to_stop_;
  // Ranks also yield to a signal that has passed the launchers by.
  const bool is_free = attempt.has_lost_machine || result.has_stalled() ||
                       (attempt.has_yielded && !result.is_bad()) ||
                       (attempt.is_regrouping && (attempt.was_cut_short || result.is_bad())) ||
                       (!was_told_to_end && blame_newcomers(attempt, outcome));
  for (Member& member : members_) member.machine.reset();
  const bool may_retry =
      result.is_worth_retrying() && record_.failures < plan_.settings.max_restarts;
  if (was_told_to_end && attempt.has_lost_machine && outcome.status == 0) {
    finish({1, "muster: a machine was lost while the job was stopping\n"});
    return;
  }
  if (was_told_to_end || !(is_free || may_retry)) {
    finish(outcome);
    return;
  }
  if (result.has_stalled()) {
    say("a rank is suspended, as by SIGSTOP");
  } else if (result.is_bad() && !attempt.has_lost_machine) {
    for (Member& member : members_) member.guest.link.send(Warning{outcome.report});
  }
  if (!is_free) {
    say(fmt::format("restart {} of {}", ++record_.failures, plan_.settings.max_restarts));
  }
  deadline_ = from_now(plan_.timeout());
  reminder_ = Reminder(Seconds(0));
}

// One that lacks the model or a mount must not end a job that ran without it. It gets a second try.
bool ElasticCoordinator::blame_newcomers(const Attempt& attempt, const Finish& outcome) {
  const auto is_new = [](const Member& member) { return member.machine && !member.is_proven; };
  if (attempt.has_stepped) failures_with_newcomers_ = 0;
  if (attempt.has_stepped || !attempt.result.is_bad() ||
      (outcome.status > 128 && outcome.status < 160) || std::ranges::none_of(members_, is_new) ||
      candidates().empty() || !candidates().front()->is_proven) {
    return false;
  }
  if (++failures_with_newcomers_ < 2) return true;
  failures_with_newcomers_ = 0;
  for (Member& member : members_) {
    if (!is_new(member)) continue;
    say(fmt::format("going on without {}, with which the ranks fail to start",
                    member.guest.hello.host));
    member.guest.link.send(Finish{1, outcome.report});
    member.is_leaving = true;
  }
  return true;
}

void ElasticCoordinator::finish(const Finish& finish) {
  has_ended_ = true;
  if (lease_.has_term_after(record_.term)) return;
  record_.status = finish.status;
  lease_.write(record_);
  for (Member& member : members_) member.guest.link.send(finish);
}

std::vector<ElasticCoordinator::Member*> ElasticCoordinator::candidates() {
  std::vector<Member*> ready;
  for (Member& member : members_) {
    if (member.is_leaving) continue;
    ready.insert(member.guest.hello.participant == 0 ? ready.begin() : ready.end(), &member);
  }
  if (!ready.empty() && ready.front()->guest.hello.participant != 0) ready.clear();
  return ready;
}

void ElasticCoordinator::say(const std::string& text) {
  for (Member& member : members_) {
    member.guest.link.send(Warning{fmt::format("muster: {}\n", text)});
  }
}

void ElasticCoordinator::tell_running(const Message& message) {
  for (Member& member : members_) {
    if (member.machine) member.guest.link.send(message);
  }
}

}  // namespace muster::launcher
