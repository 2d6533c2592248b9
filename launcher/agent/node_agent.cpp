#include "launcher/agent/node_agent.h"

#include <iostream>

#include "base/fail.h"
#include "base/text.h"
#include "launcher/agent/worker_group.h"
#include "launcher/rendezvous/heartbeat.h"
#include "launcher/rendezvous/link.h"
#include "launcher/rendezvous/secrets.h"

namespace muster::launcher {
namespace {

class NodeAgent {
 public:
  NodeAgent(Events& events, const Address& coordinator, Hello hello, Secret secret, Seconds timeout)
      : events_(events),
        coordinator_(coordinator),
        place_(fmt::format("{} port {}", coordinator.host(), coordinator.port())),
        hello_(std::move(hello)),
        secret_(std::move(secret)),
        timeout_(timeout) {}

  int run() {
    connect();
    while (!finish_ || (workers_ && !workers_->has_ended())) step();
    // mpirun has nothing to add to the coordinator's report, so it is told that all is well.
    if (is_agent() && was_told_to_finish_) return 0;
    events_.interruptibly([&] { std::cerr << printable_lines(finish_->report); });
    return finish_->status;
  }

 private:
  bool is_agent() const { return hello_.settings.empty(); }

  void connect() {
    Reminder reminder;
    for (const auto deadline = from_now(timeout_); !finish_;) {
      const std::string cause = try_to_join(deadline);
      if (link_ || finish_) return;
      if (Clock::now() >= deadline) {
        give_up(
            fmt::format("machine 0 did not answer at {} within {} s: {}. Start muster launch there "
                        "with --machine-rank 0, and check the address and any firewall",
                        place_, timeout_.count(), cause));
      } else if (reminder.is_due()) {
        std::cerr << fmt::format("muster: waiting for machine 0 at {} ({})\n", place_, cause);
      }
      events_.wake_at(from_now(Seconds(0.1)));
      take_signal(events_.wait());
    }
  }

  /// Makes the link, or gives up, or returns why it is worth another try.
  std::string try_to_join(Clock::time_point deadline) {
    Descriptor socket = coordinator_.try_connect(Seconds(1));
    if (!socket) return errno_text();
    const Address here = Address::local_end(socket);
    Connection connection(std::move(socket), Connection::Role::kClient, secret_,
                          link_timeout(timeout_));
    // A short time-out must not cut off a coordinator that is there.
    deadline = std::max(deadline, from_now(Seconds(5)));
    while (!connection.shake_hands() && connection.loss().empty() && !finish_) {
      if (Clock::now() >= deadline) return "what has the port is suspended, or another program";
      events_.wake_for(connection.socket().get());
      events_.wake_at(deadline);
      take_signal(events_.wait());
    }
    if (connection.is_trusted() && !finish_) {
      greet(std::move(connection), here);
    } else if (const std::string cause = why_refused(connection, place_, secret_); !cause.empty()) {
      give_up(cause);
    }
    return "it hung up, as another version of Muster would";
  }

  void greet(Connection connection, const Address& here) {
    if (is_agent() && hello_.participant == 0) {
      store_port_ = here.with_port(0).bind();
      hello_.store_port = Address::local_end(store_port_).port();
    }
    link_.emplace(std::move(connection));
    link_->send(hello_);
    // The coordinator's own time runs out first, and it knows who is missing.
    start_by_ = from_now(timeout_ + Seconds(5));
  }

  void step() {
    events_.wake_for(link_->socket().get());
    if (workers_) {
      workers_->watch(events_);
    } else {
      events_.wake_at(start_by_);
    }
    take_signal(events_.wait());
    while (const auto message = link_->receive()) obey(*message);
    if (workers_) workers_->update(events_);

    if (!link_->loss().empty()) {
      give_up(fmt::format("lost machine 0 at {}: {}", place_, link_->loss()));
    } else if (workers_ && workers_->has_ended()) {
      const std::string silence = heartbeat_.silence(*link_, events_);
      if (!silence.empty()) give_up(fmt::format("lost machine 0 at {}: {}", place_, silence));
    } else if (!workers_ && Clock::now() >= start_by_) {
      give_up(fmt::format(
          "the job at {} did not start within {} s; check that all machines have started", place_,
          timeout_.count()));
    }
  }

  void take_signal(int signal) {
    if (signal == 0) return;
    const auto pass_on = [&](int passed) {
      if (!workers_) return;
      link_->send(Relay{passed});
      workers_->deliver(passed);
    };
    pass_on(signal);
    if (signal == SIGSTOP) {
      Events::suspend();
      pass_on(SIGCONT);
    } else if (is_interrupt(signal) && !finish_) {
      // It does not wait to be told, because the coordinator may be what is stuck.
      finish_ = {128 + signal, interruption_report(signal)};
    }
  }

  void obey(const Message& message) {
    heartbeat_.hear(message, *link_);
    if (const auto* warning = std::get_if<Warning>(&message)) {
      if (!is_agent()) std::cerr << printable_lines(warning->text);
    } else if (const auto* start = std::get_if<Start>(&message)) {
      if (!finish_) start_workers(*start);
    } else if (const auto* finish = std::get_if<Finish>(&message)) {
      finish_ = *finish;
      was_told_to_finish_ = true;
      if (workers_) workers_->abort();
    } else if (const auto* relay = std::get_if<Relay>(&message); relay != nullptr && workers_) {
      workers_->deliver(relay->signal);
    } else if (std::holds_alternative<Abort>(message) && workers_) {
      workers_->abort();
    }
  }

  void start_workers(Start start) {
    start.secret = secret_of_ranks(secret_, start);
    workers_.emplace(parse_settings(is_agent() ? start.settings : hello_.settings),
                     is_agent() ? start.command : hello_.command, start, !is_agent(),
                     [this](const Message& report) { pass_report(report); });
  }

  void pass_report(const Message& report) {
    link_->send(report);
    const auto* ended = std::get_if<Ended>(&report);
    if (ended == nullptr) return;
    own_failure_ = ended->failure ? failure_report(*ended->failure) : "";
    if (finish_ && !was_told_to_finish_) finish_->report += own_failure_ + ended->notes;
  }

  void give_up(const std::string& cause) {
    if (finish_) return;
    finish_ = {1, fmt::format("muster: {}\n{}", cause, own_failure_)};
    if (workers_) workers_->abort();
  }

  Events& events_;
  Address coordinator_;
  std::string place_;
  Hello hello_;
  Secret secret_;
  Seconds timeout_;
  Heartbeat heartbeat_{timeout_};
  Descriptor store_port_;
  std::optional<Link> link_;
  Clock::time_point start_by_;
  std::optional<WorkerGroup> workers_;
  /// For when the coordinator cannot report it.
  std::string own_failure_;
  std::optional<Finish> finish_;
  bool was_told_to_finish_ = false;
};

}  // namespace

int follow(Events& events, const Address& coordinator, Hello hello, Secret secret,
           Seconds timeout) {
  return NodeAgent(events, coordinator, std::move(hello), std::move(secret), timeout).run();
}

}  // namespace muster::launcher
