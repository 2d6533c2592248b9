#include "launcher/coordinator/coordinator.h"

#include <algorithm>
#include <iostream>

#include "base/text.h"
#include "launcher/agent/worker_group.h"
#include "launcher/coordinator/mpirun.h"
#include "launcher/coordinator/participants.h"
#include "launcher/rendezvous/heartbeat.h"
#include "launcher/rendezvous/secrets.h"

namespace muster::launcher {
namespace {

class Coordinator {
 public:
  Coordinator(Events& events, const Plan& plan, Descriptor listener, std::string host)
      : events_(events),
        plan_(plan),
        host_(std::move(host)),
        secret_(secret_of(plan)),
        run_id_("muster-" + Secret::random().text().substr(0, 16)),
        participants_(plan, plan.uses_mpirun ? run_id_ : plan.settings.rdzv_id) {
    if (listener) reception_.emplace(std::move(listener), secret_, plan.timeout());
    if (plan.uses_mpirun) return;
    store_port_ = (reception_ ? reception_->address().with_port(0)
                              : Address::resolve(host_, plan.settings.main_process_port))
                      .bind();
  }

  int run() {
    for (int restarts = 0;; ++restarts) {
      attempt(restarts);
      Finish finish = run_result_.conclusion();
      const bool retries = run_result_.is_worth_retrying() &&
                           restarts < plan_.settings.max_restarts && !was_interrupted_ &&
                           !has_lost_someone_;
      if (retries) {
        finish.report +=
            fmt::format("muster: restart {} of {}\n", restarts + 1, plan_.settings.max_restarts);
      }
      participants_.tell_all(retries && !mpirun_ ? Message(Warning{finish.report}) : finish);
      if (mpirun_) end_mpirun(finish);
      events_.interruptibly([&] { std::cerr << printable_lines(finish.report); });
      if (!retries || events_.was_interrupted()) return finish.status;
    }
  }

 private:
  void attempt(int restarts) {
    run_result_ = {};
    has_started_ = false;
    give_up_at_.reset();
    workers_.reset();
    heartbeats_.clear();
    if (plan_.uses_mpirun) {
      mpirun_.emplace(plan_, host_, reception_->address().port(), run_id_, secret_);
    }
    meet();
    if (mpirun_ && !run_result_.is_bad()) check_agents();
    if (run_result_.is_bad()) return;
    start(restarts);
    const auto is_awaited = [&](const auto& participant) {
      return !run_result_.has_ended(participant.first);
    };
    while ((workers_ && !workers_->has_ended()) ||
           std::ranges::any_of(participants_.taken(), is_awaited)) {
      step();
    }
  }

  void meet() {
    const auto deadline = from_now(plan_.timeout());
    for (Reminder reminder(Seconds(mpirun_ ? 10 : 1));
         !participants_.vacant().empty() && !run_result_.is_bad();) {
      const std::string absent = participants_.name(participants_.vacant());
      const std::string place = fmt::format("{} port {}", host_, reception_->address().port());
      std::cerr << reception_->take_refusals();
      if (Clock::now() >= deadline) {
        run_result_.note_fault(
            fmt::format("{} did not arrive at {} within {} s; check that each was started and can "
                        "reach that address, or raise --timeout",
                        absent, place, plan_.timeout().count()));
        return;
      }
      if (reminder.is_due()) {
        const Warning warning{fmt::format("muster: waiting for {} at {}\n", absent, place)};
        std::cerr << warning.text;
        participants_.tell_all(warning);
      }
      events_.wake_at(std::min(deadline, reminder.next()));
      step();
    }
  }

  void check_agents() {
    std::vector<Hello*> agents;
    for (auto& [participant, guest] : participants_.taken()) agents.push_back(&guest.hello);
    check_placement(plan_, agents, run_result_);
  }

  void start(int restarts) {
    has_started_ = true;
    Start start{.machines = plan_.machines(), .run_id = run_id_, .restarts = restarts};
    if (mpirun_) {
      start_agents(start);
      return;
    }
    start.ranks = start.local_size = plan_.ranks() / plan_.machines();
    start.store_host = host_;
    start.store_port = Address::local_end(store_port_).port();
    for (auto& [participant, guest] : participants_.taken()) {
      Start theirs = start;
      theirs.machine = participant;
      theirs.first_rank = participant * start.ranks;
      guest.link.send(theirs);
    }
    start.secret = secret_of_ranks(secret_, start);
    workers_.emplace(plan_.settings, plan_.command, start, true,
                     [this](const Message& report) { run_result_.note(0, report); });
  }

  void start_agents(Start start) {
    const Reception::Guest& first = participants_.taken().at(0);
    start.store_host = Address::remote_end(first.link.socket()).host();
    start.store_port = first.hello.store_port;
    start.settings = print_settings(plan_.settings);
    start.command = plan_.command;
    start.machine = -1;
    for (auto& [participant, guest] : participants_.taken()) {
      start.first_rank = participant;
      start.first_local_rank = guest.hello.local_rank;
      start.local_size = guest.hello.local_size;
      if (start.first_local_rank == 0) ++start.machine;  // mpirun fills one machine after another.
      guest.link.send(start);
    }
  }

  void step() {
    if (reception_) reception_->watch(events_);
    for (const auto& [participant, guest] : participants_.taken()) {
      events_.wake_for(guest.link.socket().get());
    }
    if (workers_) workers_->watch(events_);
    if (give_up_at_ && Clock::now() < *give_up_at_) events_.wake_at(*give_up_at_);
    if (has_started_ && run_result_.is_bad() && !give_up_at_) events_.wake_at(Clock::now());

    const int signal = events_.wait();
    if (signal != 0) relay(signal);
    if (signal == SIGSTOP) {
      Events::suspend();
      relay(SIGCONT);
    }
    if (workers_) workers_->update(events_);
    if (reception_) {
      for (Reception::Guest& guest : reception_->take_guests()) {
        participants_.receive(std::move(guest), has_started_, run_result_);
      }
    }
    auto& taken = participants_.taken();
    for (auto participant = taken.begin(); participant != taken.end();) {
      participant = hear(participant->first, participant->second) ? std::next(participant)
                                                                  : taken.erase(participant);
    }
    if (mpirun_) mpirun_->update(events_, run_result_);
    if (has_started_ && run_result_.is_bad() && !give_up_at_) wind_up();
  }

  /// Returns false if the node agent is gone.
  bool hear(int participant, Reception::Guest& guest) {
    Heartbeat& heartbeat = heartbeats_.try_emplace(participant, plan_.timeout()).first->second;
    while (const auto message = guest.link.receive()) {
      heartbeat.hear(*message, guest.link);
      if (mpirun_) mpirun_->hear(participant, *message, run_result_);
      if (const auto* passed = std::get_if<Relay>(&*message)) {
        relay(passed->signal, participant);
      } else {
        run_result_.note(participant, *message);
      }
    }
    const bool is_overdue =
        give_up_at_ && Clock::now() >= *give_up_at_ && !run_result_.has_ended(participant);
    const std::string loss =
        guest.link.loss().empty() ? heartbeat.silence(guest.link, events_) : guest.link.loss();
    if (loss.empty() && !is_overdue) return true;
    heartbeats_.erase(participant);
    // Before the start, its place is simply free again.
    has_lost_someone_ |= has_started_;
    if ((has_started_ || mpirun_) && !run_result_.has_ended(participant)) {
      run_result_.note_fault(fmt::format("lost {} on {}: {}", participants_.name({participant}),
                                         guest.hello.host, loss));
    }
    return false;
  }

  void relay(int signal, int from = -1) {
    if (is_interrupt(signal)) {
      was_interrupted_ = true;
      run_result_.note_interrupt(signal);
      if (mpirun_) mpirun_->hurry();
    }
    if (signal == SIGKILL) give_up_at_ = from_now(kGraceAfterFailure);
    if (workers_) workers_->deliver(signal);
    participants_.tell_all(Relay{signal}, from);
  }

  void wind_up() {
    const Seconds grace = run_result_.was_interrupted()
                              ? Seconds(plan_.settings.grace_period_seconds)
                              : kGraceAfterFailure;
    give_up_at_ = from_now(grace + kReportingTime);
    if (run_result_.was_interrupted()) return;
    if (workers_) workers_->abort();
    participants_.tell_all(Abort{});
  }

  void end_mpirun(Finish& finish) {
    Seconds time_limit = plan_.timeout();
    if (run_result_.is_bad()) time_limit = std::min(time_limit / 2, kReportingTime);
    if (has_lost_someone_ || !has_started_) time_limit = {};
    if (const std::string loss = mpirun_->finish(events_, time_limit);
        has_started_ && !loss.empty()) {
      finish.report += fmt::format("muster: {}\n", loss);
      if (finish.status == 0) finish.status = 1;
    }
    mpirun_.reset();
    participants_.taken().clear();
  }

  Events& events_;
  const Plan& plan_;
  std::string host_;
  Secret secret_;
  std::string run_id_;
  Participants participants_;
  std::optional<Reception> reception_;
  /// Held for rank 0.
  Descriptor store_port_;
  bool was_interrupted_ = false;
  bool has_lost_someone_ = false;

  // Of the present attempt.
  RunResult run_result_;
  bool has_started_ = false;
  /// Set once the worker groups have been told to end.
  std::optional<Clock::time_point> give_up_at_;
  /// By participant.
  std::map<int, Heartbeat> heartbeats_;
  std::optional<Mpirun> mpirun_;
  std::optional<WorkerGroup> workers_;
};

}  // namespace

int lead(Events& events, const Plan& plan, Descriptor listener, std::string host) {
  return Coordinator(events, plan, std::move(listener), std::move(host)).run();
}

}  // namespace muster::launcher
