#include "launcher/leader.h"

#include <algorithm>
#include <iostream>

#include "launcher/crew.h"
#include "launcher/mpirun.h"
#include "launcher/pulse.h"
#include "launcher/seats.h"
#include "launcher/secrets.h"
#include "settings/text.h"

namespace muster::launcher {
namespace {

/// How long a crew may take beyond its grace period to say that it has ended.
constexpr Seconds kReportingTime{5};

class Leader {
 public:
  Leader(Events& events, const Plan& plan, Descriptor listener, std::string host)
      : events_(events),
        plan_(plan),
        host_(std::move(host)),
        secret_(secret_of(plan)),
        run_id_("muster-" + Secret::random().text().substr(0, 16)),
        seats_(plan, plan.uses_mpirun ? run_id_ : plan.settings.rdzv_id) {
    if (listener) reception_.emplace(std::move(listener), secret_, plan.timeout());
    if (plan.uses_mpirun) return;
    store_port_ = (reception_ ? reception_->address().with_port(0)
                              : Address::resolve(host_, plan.settings.main_process_port))
                      .bind();
  }

  int run() {
    for (int restarts = 0;; ++restarts) {
      attempt(restarts);
      Finish finish = verdict_.conclusion();
      const bool retries = verdict_.is_worth_retrying() && restarts < plan_.settings.max_restarts &&
                           !was_interrupted_ && !has_lost_someone_;
      if (retries) {
        finish.report +=
            fmt::format("muster: restart {} of {}\n", restarts + 1, plan_.settings.max_restarts);
      }
      seats_.tell_all(retries && !mpirun_ ? Message(Notice{finish.report}) : finish);
      if (mpirun_) end_mpirun(finish);
      events_.interruptibly([&] { std::cerr << printable_lines(finish.report); });
      if (!retries || events_.was_interrupted()) return finish.status;
    }
  }

 private:
  void attempt(int restarts) {
    verdict_ = {};
    has_started_ = false;
    give_up_at_.reset();
    crew_.reset();
    pulses_.clear();
    if (plan_.uses_mpirun) {
      mpirun_.emplace(plan_, host_, reception_->address().port(), run_id_, secret_);
    }
    meet();
    if (mpirun_ && !verdict_.is_bad()) check_agents();
    if (verdict_.is_bad()) return;
    start(restarts);
    const auto is_awaited = [&](const auto& seat) { return !verdict_.has_ended(seat.first); };
    while ((crew_ && !crew_->has_ended()) || std::ranges::any_of(seats_.taken(), is_awaited)) {
      step();
    }
  }

  void meet() {
    const auto deadline = from_now(plan_.timeout());
    for (Reminder reminder(Seconds(mpirun_ ? 10 : 1));
         !seats_.vacant().empty() && !verdict_.is_bad();) {
      const std::string absent = seats_.name(seats_.vacant());
      const std::string place = fmt::format("{} port {}", host_, reception_->address().port());
      mention_refused();
      if (Clock::now() >= deadline) {
        verdict_.note_fault(
            fmt::format("{} did not arrive at {} within {} s; check that each was started and can "
                        "reach that address, or raise --timeout",
                        absent, place, plan_.timeout().count()));
        return;
      }
      if (reminder.is_due()) {
        const Notice notice{fmt::format("muster: waiting for {} at {}\n", absent, place)};
        std::cerr << notice.text;
        seats_.tell_all(notice);
      }
      events_.wake_at(std::min(deadline, reminder.next()));
      step();
    }
  }

  void mention_refused() {
    for (const std::string& host : reception_->refused()) {
      if (!mentioned_.insert(host).second) continue;
      const std::string remedy =
          secret_.file().empty() ? ""
                                 : "; if it is of this job, give it a copy of " + secret_.file();
      std::cerr << fmt::format("muster: turned away a launcher at {}: it has another secret{}\n",
                               host, printable(remedy));
    }
  }

  void check_agents() {
    std::vector<Hello*> agents;
    for (auto& [seat, guest] : seats_.taken()) agents.push_back(&guest.hello);
    check_placement(plan_, agents, verdict_);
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
    for (auto& [seat, guest] : seats_.taken()) {
      Start theirs = start;
      theirs.machine = seat;
      theirs.first_rank = seat * start.ranks;
      guest.link.send(theirs);
    }
    start.secret = secret_of_ranks(secret_, start);
    crew_.emplace(plan_.settings, plan_.command, start, true,
                  [this](const Message& report) { verdict_.note(0, report); });
  }

  void start_agents(Start start) {
    const Reception::Guest& first = seats_.taken().at(0);
    start.store_host = Address::remote_end(first.link.socket()).host();
    start.store_port = first.hello.store_port;
    start.settings = print_settings(plan_.settings);
    start.command = plan_.command;
    start.machine = -1;
    for (auto& [seat, guest] : seats_.taken()) {
      start.first_rank = seat;
      start.first_local_rank = guest.hello.local_rank;
      start.local_size = guest.hello.local_size;
      if (start.first_local_rank == 0) ++start.machine;  // mpirun fills one machine after another.
      guest.link.send(start);
    }
  }

  void step() {
    if (reception_) reception_->watch(events_);
    for (const auto& [seat, guest] : seats_.taken()) events_.wake_for(guest.link.socket().get());
    if (crew_) crew_->watch(events_);
    if (give_up_at_ && Clock::now() < *give_up_at_) events_.wake_at(*give_up_at_);
    if (has_started_ && verdict_.is_bad() && !give_up_at_) events_.wake_at(Clock::now());

    const int signal = events_.wait();
    if (signal != 0) relay(signal);
    if (signal == SIGSTOP) {
      Events::suspend();
      relay(SIGCONT);
    }
    if (crew_) crew_->update(events_);
    if (reception_) {
      for (Reception::Guest& guest : reception_->take_guests()) {
        seats_.receive(std::move(guest), has_started_, verdict_);
      }
    }
    auto& taken = seats_.taken();
    for (auto seat = taken.begin(); seat != taken.end();) {
      seat = hear(seat->first, seat->second) ? std::next(seat) : taken.erase(seat);
    }
    if (mpirun_) mpirun_->update(events_, verdict_);
    if (has_started_ && verdict_.is_bad() && !give_up_at_) wind_up();
  }

  /// Returns false if the follower is gone.
  bool hear(int seat, Reception::Guest& guest) {
    Pulse& pulse = pulses_.try_emplace(seat, plan_.timeout()).first->second;
    while (const auto message = guest.link.receive()) {
      pulse.hear(*message, guest.link);
      if (mpirun_) mpirun_->hear(seat, *message, verdict_);
      if (const auto* passed = std::get_if<Relay>(&*message)) {
        relay(passed->signal, seat);
      } else {
        verdict_.note(seat, *message);
      }
    }
    const bool is_overdue =
        give_up_at_ && Clock::now() >= *give_up_at_ && !verdict_.has_ended(seat);
    const std::string loss =
        guest.link.loss().empty() ? pulse.silence(guest.link, events_) : guest.link.loss();
    if (loss.empty() && !is_overdue) return true;
    pulses_.erase(seat);
    // Before the start, its seat is simply free again.
    has_lost_someone_ |= has_started_;
    if ((has_started_ || mpirun_) && !verdict_.has_ended(seat)) {
      verdict_.note_fault(
          fmt::format("lost {} on {}: {}", seats_.name({seat}), guest.hello.host, loss));
    }
    return false;
  }

  void relay(int signal, int from = -1) {
    if (is_interrupt(signal)) {
      was_interrupted_ = true;
      verdict_.note_interrupt(signal);
      if (mpirun_) mpirun_->hurry();
    }
    if (signal == SIGKILL) give_up_at_ = from_now(kGraceAfterFailure);
    if (crew_) crew_->deliver(signal);
    seats_.tell_all(Relay{signal}, from);
  }

  void wind_up() {
    const Seconds grace = verdict_.was_interrupted() ? Seconds(plan_.settings.grace_period_seconds)
                                                     : kGraceAfterFailure;
    give_up_at_ = from_now(grace + kReportingTime);
    if (verdict_.was_interrupted()) return;
    if (crew_) crew_->abort();
    seats_.tell_all(Abort{});
  }

  void end_mpirun(Finish& finish) {
    Seconds time_limit = plan_.timeout();
    if (verdict_.is_bad()) time_limit = std::min(time_limit / 2, kReportingTime);
    if (has_lost_someone_ || !has_started_) time_limit = {};
    if (const std::string loss = mpirun_->finish(events_, time_limit);
        has_started_ && !loss.empty()) {
      finish.report += fmt::format("muster: {}\n", loss);
      if (finish.status == 0) finish.status = 1;
    }
    mpirun_.reset();
    seats_.taken().clear();
  }

  Events& events_;
  const Plan& plan_;
  std::string host_;
  Secret secret_;
  std::string run_id_;
  Seats seats_;
  std::optional<Reception> reception_;
  /// Those that the reception has refused, and the user knows of.
  std::set<std::string> mentioned_;
  /// Held for rank 0.
  Descriptor store_port_;
  bool was_interrupted_ = false;
  bool has_lost_someone_ = false;

  // Of the present attempt.
  Verdict verdict_;
  bool has_started_ = false;
  /// Set once the crews have been told to end.
  std::optional<Clock::time_point> give_up_at_;
  /// By seat.
  std::map<int, Pulse> pulses_;
  std::optional<Mpirun> mpirun_;
  std::optional<Crew> crew_;
};

}  // namespace

int lead(Events& events, const Plan& plan, Descriptor listener, std::string host) {
  return Leader(events, plan, std::move(listener), std::move(host)).run();
}

}  // namespace muster::launcher
