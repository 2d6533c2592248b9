#include "launcher/agent/worker_group.h"

#include <algorithm>
#include <tuple>

#include "base/elastic.h"
#include "base/error_channel.h"
#include "launcher/agent/environment.h"
#include "launcher/platform/cores.h"

namespace muster::launcher {

WorkerGroup::WorkerGroup(const Settings& settings, const std::vector<std::string>& command,
                         const Start& start, bool is_launcher, Report report)
    : report_(std::move(report)),
      is_launcher_(is_launcher),
      first_rank_(start.first_rank),
      host_(start.machines > 1 || settings.is_elastic() ? host_name() : ""),
      grace_(settings.grace_period_seconds),
      timeout_(settings.timeout_seconds),
      // A rank that waits for it can say more, so that one goes first. An elastic job cannot wait.
      longest_suspension_(settings.is_elastic()
                              ? std::min(timeout_, Seconds(settings.heartbeat_timeout_seconds))
                              : timeout_ + Seconds(3)),
      output_(settings.log_dir, is_launcher) {
  try {
    start_ranks(settings, command, start);
  } catch (const Error& error) {
    const auto* start_error = dynamic_cast<const StartError*>(&error);
    outcome_.failure = {.host = host_,
                        .ending = {.code = start_error != nullptr ? start_error->status : 1},
                        .message = error.what()};
    report_(Failing{});
    abort();
  }
  output_.start();
}

void WorkerGroup::start_ranks(const Settings& settings, const std::vector<std::string>& command,
                              const Start& start) {
  const int cores = usable_cores();
  if (settings.is_elastic()) regroup_ = make_pipe(O_NONBLOCK);
  for (int index = 0; index < start.ranks && !settings.log_dir.empty(); ++index) {
    open_log(settings.log_dir, first_rank_ + index);
  }
  for (int index = 0; index < start.ranks; ++index) {
    const int rank = first_rank_ + index;
    const Descriptor out = output_.connect(rank, STDOUT_FILENO);
    const Descriptor err = output_.connect(rank, STDERR_FILENO);
    ProcessSpec spec{.command = command,
                     .variables = rank_variables(settings, start, index, cores),
                     .keeps_input = rank == 0,
                     .output_fd = out.get(),
                     .error_fd = err.get(),
                     .inherited_fd = regroup_.reader.get()};
    if (regroup_.reader) {
      spec.variables[elastic::kRegroupVariable] = error_channel::describe(spec.inherited_fd);
    }
    if (settings.enable_cpu_affinity) {
      spec.cpus = share_of_cpus(start.first_local_rank + index, start.local_size);
    }
    ranks_.emplace_back(std::move(spec), &*reaper_);
    running_.push_back(rank);
  }
}

void WorkerGroup::watch(Events& events) const {
  if (has_ended_) return;
  for (const Process& rank : ranks_) events.wake_for(rank.channel());
  events.wake_at(deadline_.value_or(next_round_));
  if (ranks_are_gone() && !is_draining_) events.wake_at(Clock::now());
  output_.watch(events);
}

void WorkerGroup::update(const Events& events) {
  if (has_ended_) return;
  std::ranges::for_each(ranks_, &Process::read_channel);
  collect_endings(events.first_to_end());
  if (!has_arrived_ && std::ranges::any_of(ranks_, &Process::has_arrived)) {
    has_arrived_ = true;
    report_(Arrived{});
  }
  if (ranks_are_gone() && !is_draining_) drain();
  if (output_.update()) {
    finish();
  } else if (deadline_ && Clock::now() >= *deadline_) {
    kill_now();
  } else if (Clock::now() >= next_round_) {
    look_for_stalls();
  }
}

// After the last collective, no other rank would notice. Rounds are counted, and not time, because
// this process may have been suspended too.
void WorkerGroup::look_for_stalls() {
  next_round_ = from_now(Seconds(1));
  for (const int rank : running_) {
    int& rounds = rounds_suspended_[rank];
    rounds = process(rank).is_suspended() && !is_paused_ ? rounds + 1 : 0;
    if (rounds > longest_suspension_.count() && !is_ending_) report_(Stalled{rank});
  }
  if (dying_.has_run_out(was_killed_)) abandon_the_unkillable();
  if (!is_launcher_ && output_stall_.has_run_out(output_.is_held_up() && !is_paused_)) {
    report_(HeldUp{});
  }
}

void WorkerGroup::deliver(int signal) {
  if (signal == SIGUSR1 || signal == SIGUSR2) {
    for (const Process& rank : ranks_) ::kill(rank.pid(), signal);
  } else if (signal == SIGKILL) {
    kill_now();
  } else if (is_interrupt(signal)) {
    was_interrupted_ = true;
    output_.hurry();
    ask_to_end(signal, grace_);
  } else {
    is_paused_ = signal == SIGSTOP;
    signal_all(signal);
  }
}

void WorkerGroup::abort() {
  if (!is_launcher_) output_.hurry();  // It may be mpirun that has failed.
  ask_to_end(SIGTERM, kGraceAfterFailure);
}

void WorkerGroup::ask_to_regroup() const {
  if (regroup_.writer) std::ignore = ::write(regroup_.writer.get(), "!", 1);
}

void WorkerGroup::collect_endings(pid_t first) {
  std::vector<int> ranks = std::exchange(running_, {});
  std::ranges::stable_partition(ranks, [&](int rank) { return process(rank).pid() == first; });
  for (const int rank : ranks) {
    const std::optional<Ending> ending = process(rank).ending();
    if (!ending) {
      running_.push_back(rank);
      continue;
    }
    process(rank).read_channel();
    const std::string& message = process(rank).error_message();
    if (!message.empty()) errors_[rank] = message;
    if (ending->status() != 0) {
      note_failure(rank, *ending);
      continue;
    }
    // A wrapper script may have gone on after its program failed.
    if (!message.empty()) note_error(rank);
    if (!process(rank).has_arrived()) report_(LeftEarly{rank});
  }
  std::ranges::sort(running_);
  if (outcome_.failure && !is_ending_) {
    report_(Failing{});
    abort();
  }
}

void WorkerGroup::note_error(int rank) {
  outcome_.notes += fmt::format("error on rank {}: {}\n", rank, errors_.at(rank));
}

void WorkerGroup::note_failure(int rank, Ending ending) {
  const std::string& message = process(rank).error_message();
  if (is_ending_) {
    // A rank may fail while it saves its work on the way out.
    if (!message.empty()) note_error(rank);
  } else if (outcome_.failure) {
    outcome_.failure->also_failed.push_back(rank);
  } else {
    outcome_.failure = {.rank = rank,
                        .pid = process(rank).pid(),
                        .host = host_,
                        .ending = ending,
                        .message = message};
  }
}

void WorkerGroup::ask_to_end(int signal, Seconds grace) {
  if (std::exchange(is_ending_, true)) return;
  outcome_.stopped = running_;
  signal_all(signal);
  signal_all(SIGCONT);
  deadline_ = from_now(grace);
}

void WorkerGroup::kill_now() {
  was_killed_ = true;
  for (const int rank : running_) {
    outcome_.notes +=
        fmt::format("  rank {} did not end in time and was killed; see --grace-period\n", rank);
  }
  signal_all(SIGKILL);
  deadline_.reset();
}

void WorkerGroup::abandon_the_unkillable() {
  for (const int rank : std::exchange(running_, {})) {
    outcome_.notes += fmt::format(
        "  rank {} (pid {}) outlasts SIGKILL: a driver, a file system or a debugger holds it\n",
        rank, process(rank).pid());
  }
}

void WorkerGroup::signal_all(int signal) const {
  for (const Process& rank : ranks_) rank.signal_all(signal);
}

// A signal ends a wrapper script at once, while its program may still be saving. That holds the
// error channel, and gets the rest of the grace period.
bool WorkerGroup::ranks_are_gone() const {
  const auto has_heirs = [](const Process& rank) { return rank.channel() >= 0; };
  return running_.empty() &&
         !(was_interrupted_ && deadline_ && std::ranges::any_of(ranks_, has_heirs));
}

void WorkerGroup::drain() {
  is_draining_ = true;
  outcome_.has_yielded = std::ranges::any_of(ranks_, &Process::has_yielded);
  outcome_.has_stepped = std::ranges::any_of(ranks_, &Process::has_stepped);
  ranks_.clear();  // Kills whatever they left running.
  reaper_.reset();
  output_.finish();
}

void WorkerGroup::finish() {
  has_ended_ = true;
  for (const auto& [rank, message] : errors_) output_.log(rank, "error: " + message + "\n");
  if (outcome_.failure && outcome_.failure->pid != 0) {
    outcome_.failure->last_lines = output_.last_lines(outcome_.failure->rank);
  }
  // With no `Failing` before it, this lets the other worker groups finish their work.
  if (!outcome_.failure && !output_.loss().empty()) {
    outcome_.failure = {.host = host_, .ending = {.code = 1}, .message = output_.loss()};
  }
  report_(outcome_);
}

}  // namespace muster::launcher
