#include "launcher/elastic/member.h"

#include <fmt/format.h>

#include <iostream>

#include "base/text.h"
#include "launcher/agent/worker_group.h"
#include "launcher/coordinator/participants.h"
#include "launcher/elastic/elastic_coordinator.h"
#include "launcher/rendezvous/secrets.h"

namespace muster::launcher {
namespace {

class ElasticMember {
 public:
  ElasticMember(Events& events, const Plan& plan)
      : events_(events), plan_(plan), secret_(secret_of(plan)), locator_(plan, secret_) {}

  int run() {
    while (true) {
      if (link_) listen();
      if (workers_) workers_->update(events_);
      if (!link_ && !finish_ && !has_ranks()) search();
      if (coordinator_) coordinator_->update(events_);
      // Its links close, so its members look for the next.
      if (coordinator_ && coordinator_->has_ended()) coordinator_.reset();
      if (finish_ && !has_ranks() && !must_see_others_out()) break;
      if (link_) events_.wake_for(link_->socket().get());
      if (workers_) workers_->watch(events_);
      take_signal(events_.wait());
    }
    const Finish& finish = finish_.value();
    events_.interruptibly([&] { std::cerr << printable_lines(finish.report); });
    return finish.status;
  }

 private:
  bool has_ranks() const { return workers_ && !workers_->has_ended(); }

  /// They would kill their ranks if the coordinator went, and those may be saving.
  bool must_see_others_out() const {
    return coordinator_ && coordinator_->is_supervising() && Clock::now() < leave_by_;
  }

  void search() {
    if (!deadline_) deadline_ = from_now(plan_.timeout());
    Locator::Result found = locator_.search(
        events_, coordinator_ ? std::optional(coordinator_->address()) : std::nullopt);
    if (auto* connection = std::get_if<Connection>(&found)) {
      Hello hello = introduce(plan_);
      hello.participant = coordinator_ ? 0 : std::max(hello.participant, 1);
      link_.emplace(std::move(*connection));
      link_->send(hello);
      heartbeat_ = Heartbeat(silence_limit(plan_));
    } else if (auto* term = std::get_if<Locator::Term>(&found)) {
      if (term->record.starts > 0) std::cerr << "muster: this machine leads the job from now on\n";
      coordinator_.emplace(plan_, secret_, locator_.lease(), std::move(*term), deadline_.value());
      events_.wake_at(Clock::now());
    } else if (const auto* finish = std::get_if<Finish>(&found)) {
      finish_ = *finish;
    } else if (!coordinator_ && Clock::now() >= deadline_) {
      finish_ = {1, fmt::format("muster: machine 0 did not answer within {} s, at {}. Start muster "
                                "launch there with --machine-rank 0, and check the address and any "
                                "firewall. For another to take its place, share a --rdzv-dir\n",
                                plan_.timeout().count(), locator_.last_try())};
    } else if (!coordinator_ && reminder_.is_due()) {
      std::cerr << fmt::format("muster: waiting for machine 0 at {}\n",
                               printable(locator_.last_try()));
    }
  }

  void listen() {
    Link& link = link_.value();
    while (const auto message = link.receive()) {
      heartbeat_.hear(*message, link);
      obey(*message);
    }
    const std::string loss = link.loss().empty() ? heartbeat_.silence(link, events_) : link.loss();
    if (loss.empty()) return;
    link_.reset();
    reminder_ = Reminder(Seconds(5));
    if (finish_) return;
    if (has_ranks()) {
      std::cerr << fmt::format("muster: lost the machine that leads the job: {}\n", loss);
      workers_->abort();
      workers_->deliver(SIGKILL);
    }
  }

  void obey(const Message& message) {
    if (const auto* warning = std::get_if<Warning>(&message)) {
      std::cerr << printable_lines(warning->text);
    } else if (const auto* welcome = std::get_if<Welcome>(&message)) {
      locator_.note_welcome(*welcome);
    } else if (const auto* finish = std::get_if<Finish>(&message)) {
      finish_ = *finish;
      if (has_ranks()) workers_->abort();
    } else if (std::holds_alternative<Start>(message) || std::holds_alternative<Spare>(message)) {
      deadline_.reset();
      locator_.note_start();
      if (const auto* start = std::get_if<Start>(&message); start && !finish_) start_ranks(*start);
    } else if (has_ranks()) {
      if (const auto* relay = std::get_if<Relay>(&message)) workers_->deliver(relay->signal);
      if (std::holds_alternative<Regroup>(message)) workers_->ask_to_regroup();
      if (std::holds_alternative<Abort>(message)) workers_->abort();
    }
  }

  void start_ranks(Start start) {
    start.secret = secret_of_ranks(secret_, start);
    workers_.emplace(plan_.settings_of_ranks(start.machines), plan_.command, start, true,
                     [this](const Message& report) { tell(report); });
  }

  void tell(const Message& message) {
    if (link_) link_->send(message);
    const auto* ended = std::get_if<Ended>(&message);
    if (ended != nullptr && finish_ && events_.was_interrupted()) finish_->report += ended->notes;
  }

  // Ctrl-C is meant for the job, but SIGTERM is how a machine is told that it is being taken away.
  void take_signal(int signal) {
    if (signal == 0) return;
    const bool leaves = signal == SIGTERM || signal == SIGHUP;
    if (leaves) {
      tell(Leaving{});
    } else if (signal != SIGSTOP && (has_ranks() || coordinator_)) {
      tell(Relay{signal});
    }
    if (has_ranks()) workers_->deliver(signal);
    if (signal == SIGSTOP) {
      Events::suspend();
      if (has_ranks()) workers_->deliver(SIGCONT);
    } else if (is_interrupt(signal) && !finish_) {
      finish_ = {128 + signal, leaves
                                   ? "muster: this machine has left the job, as a signal told it\n"
                                   : interruption_report(signal)};
      leave_by_ = from_now(Seconds(plan_.settings.grace_period_seconds) + kReportingTime);
    }
  }

  Events& events_;
  const Plan& plan_;
  Secret secret_;
  Locator locator_;
  std::optional<ElasticCoordinator> coordinator_;
  std::optional<Link> link_;
  Heartbeat heartbeat_{silence_limit(plan_)};
  std::optional<WorkerGroup> workers_;

  /// Set while the job does not run, as far as this launcher knows.
  std::optional<Clock::time_point> deadline_;
  Reminder reminder_;
  std::optional<Finish> finish_;
  Clock::time_point leave_by_;
};

}  // namespace

int take_part(Events& events, const Plan& plan) { return ElasticMember(events, plan).run(); }

}  // namespace muster::launcher
