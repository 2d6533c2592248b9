#include "launcher/coordinator/mpirun.h"

#include <fmt/ranges.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <iostream>

#include "base/fail.h"
#include "base/network.h"
#include "base/text.h"
#include "launcher/rendezvous/secrets.h"

namespace muster::launcher {
namespace {

/// What mpirun gets to stop its daemons and remove its files.
constexpr Seconds kCleanUpTime{2};
constexpr const char* kSuspendedMpirun =
    "mpirun, which carries the ranks' output, has been suspended, as by SIGSTOP, for too long";
constexpr const char* kWhyMpirunSticks =
    "A process of Open MPI may be suspended, or another program connected to one of its ports";

/// What ranks on other machines need of this one's environment.
std::vector<std::string> variables_to_export() {
  constexpr std::array<std::string_view, 9> kPrefixes = {
      "PATH=", "LD_LIBRARY_PATH=", "PYTHON", "NCCL_", "GLOO_", "TORCH_", "OMP_", "MKL_", "HF_"};
  std::vector<std::string> names;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    if (std::ranges::any_of(kPrefixes,
                            [&](std::string_view prefix) { return text.starts_with(prefix); })) {
      names.emplace_back(text.substr(0, text.find('=')));
    }
  }
  return names;
}

constexpr const char* kBackingFolderIn4 = "OMPI_MCA_btl_vader_backing_directory";
constexpr const char* kBackingFolderIn5 = "OMPI_MCA_btl_sm_backing_directory";

/// Open MPI takes 16 MiB of /dev/shm for each rank, or else aborts. Containers often have 64 in
/// all.
std::optional<std::string> stand_in_for_dev_shm(const Plan& plan) {
  constexpr std::uintmax_t kBytesPerRank = std::uintmax_t{20} << 20;
  std::error_code absent;
  if (!plan.hosts.empty() || environment_variable(kBackingFolderIn4) ||
      environment_variable(kBackingFolderIn5) ||
      std::filesystem::space("/dev/shm", absent).available >= plan.ranks() * kBytesPerRank) {
    return std::nullopt;
  }
  return environment_variable("TMPDIR").value_or("/tmp");
}

/// Each under its names in Open MPI 4 and 5. The user's own values stay.
Variables mpi_parameters(const Plan& plan) {
  // A rank that fails does not finalize MPI. Its agent reports that better than mpirun would.
  Variables parameters = {{"OMPI_MCA_orte_allowed_exit_without_sync", "1"},
                          {"PRTE_MCA_prte_allowed_exit_without_sync", "1"}};
  // Over TCP, Open MPI aborts a rank whose peer has died. That must not come before the peer's
  // report.
  parameters["OMPI_MCA_opal_abort_delay"] = "3";
  if (plan.hosts.empty()) {
    // On one machine the ranks open no port, and spend no time probing for networks.
    parameters.insert({{"OMPI_MCA_pml", "ob1"}, {"OMPI_MCA_btl", "self,vader"}});
  }
  // By default it cuts names at their first dot, and takes w.a and w.b for one machine.
  if (std::ranges::any_of(plan.hosts,
                          [](const Host& host) { return host.name.find('.') != host.name.npos; })) {
    parameters.insert(
        {{"OMPI_MCA_orte_keep_fqdn_hostnames", "1"}, {"PRTE_MCA_prte_keep_fqdn_hostnames", "1"}});
  }
  if (const auto folder = stand_in_for_dev_shm(plan)) {
    parameters[kBackingFolderIn4] = parameters[kBackingFolderIn5] = *folder;
  }
  std::erase_if(parameters,
                [](const auto& entry) { return environment_variable(entry.first).has_value(); });
  return parameters;
}

/// A file with no name, so that nothing is left of it however the launcher ends.
Descriptor hostfile_in_memory(const Plan& plan) {
  const std::string text = print_hostfile(plan.hosts);
  Descriptor file(::memfd_create("hostfile", MFD_CLOEXEC));
  if (!file || !file.write_all(std::as_bytes(std::span(text)))) {
    fail("cannot make a hostfile for mpirun: {}", errno_text());
  }
  return file;
}

/// Ranks that follow each other on one machine.
using AgentRun = std::span<Hello* const>;

std::vector<AgentRun> runs_of(const std::vector<Hello*>& agents) {
  std::vector<AgentRun> runs;
  for (std::size_t first = 0, end = 1; first < agents.size(); first = end++) {
    while (end < agents.size() && agents[end]->host == agents[first]->host &&
           agents[end]->local_rank == agents[end - 1]->local_rank + 1) {
      ++end;
    }
    runs.push_back(AgentRun(agents).subspan(first, end - first));
  }
  return runs;
}

/// As in "2 on a, 1 on b".
std::string shares_text(const std::vector<Host>& hosts) {
  constexpr std::size_t kMaxShown = 8;
  std::vector<std::string> shares;
  for (const Host& host : std::span(hosts).first(std::min(hosts.size(), kMaxShown))) {
    shares.push_back(fmt::format("{} on {}", host.slots.value(), host.without_user()));
  }
  if (hosts.size() > kMaxShown) shares.push_back(fmt::format("and so on, {} times", hosts.size()));
  return fmt::to_string(fmt::join(shares, ", "));
}

}  // namespace

std::optional<std::string> find_mpirun() {
  if (::access(MUSTER_MPIRUN, X_OK) == 0) return MUSTER_MPIRUN;
  try {
    return locate("mpirun");
  } catch (const StartError&) {
    return std::nullopt;
  }
}

ProcessSpec mpirun_spec(const Plan& plan, const std::string& hostfile,
                        const std::string& coordinator_host, const std::string& coordinator_port,
                        const std::string& job) {
  const std::optional<std::string> mpirun = find_mpirun();
  if (!mpirun) {
    fail(
        "--backend mpi and --mpirun-hostfile need Open MPI's mpirun, which is not on the PATH; "
        "install Open MPI, and build Muster again");
  }
  std::vector<std::string> command = {*mpirun,
                                      "--allow-run-as-root",
                                      "--oversubscribe",
                                      "--bind-to",
                                      "none",
                                      "-n",
                                      std::to_string(plan.ranks()),
                                      "--wdir",
                                      std::filesystem::current_path()};
  if (!plan.hosts.empty()) {
    // Not `--host`, which has no ports, and cuts an address after a user's name at its first dot.
    command.insert(command.end(), {"--hostfile", hostfile, "--map-by", "slot"});
    for (const std::string& name : variables_to_export()) {
      command.insert(command.end(), {"-x", name});
    }
  }
  command.insert(command.end(), {"-x", fmt::format("MUSTER_TIMEOUT={}", plan.timeout().count())});
  command.insert(command.end(), {std::filesystem::read_symlink("/proc/self/exe"), kAgentCommand,
                                 coordinator_host, coordinator_port, job});
  return {.command = command, .variables = mpi_parameters(plan), .keeps_input = true};
}

void check_placement(const Plan& plan, const std::vector<Hello*>& agents, RunResult& run_result) {
  std::vector<Host> planned = plan.hosts;
  if (planned.empty()) planned.push_back({host_name(), plan.ranks()});
  std::vector<Host> found;
  bool are_whole = true;
  for (const AgentRun run : runs_of(agents)) {
    found.push_back({run.front()->host, static_cast<int>(run.size())});
    are_whole = are_whole && run.front()->local_rank == 0;
    for (Hello* agent : run) agent->local_size = static_cast<int>(run.size());
  }
  // Machines need not call themselves what ssh does, and Open MPI 4 puts its own first.
  if (are_whole && std::ranges::is_permutation(planned, found, {}, &Host::slots, &Host::slots)) {
    return;
  }
  run_result.note_fault(fmt::format(
      "mpirun placed the ranks as {}, but the plan is {}. Check that the hostfile has one name "
      "for each machine, and that no parameter of Open MPI places or numbers the ranks",
      shares_text(found), shares_text(planned)));
}

Mpirun::Mpirun(const Plan& plan, const std::string& coordinator_host, int coordinator_port,
               const std::string& job, const Secret& secret)
    : reaper_(kCleanUpTime),
      hostfile_(hostfile_in_memory(plan)),
      suspension_(plan.timeout()),
      since_held_up_(plan.timeout()) {
  // Before mpirun starts, because it may itself fill /dev/shm.
  if (const auto folder = stand_in_for_dev_shm(plan)) {
    std::cerr << fmt::format("muster: /dev/shm is too small for MPI, which uses {} instead\n",
                             printable(*folder));
  }
  ProcessSpec spec = mpirun_spec(plan, fmt::format("/proc/{}/fd/{}", ::getpid(), hostfile_.get()),
                                 coordinator_host, std::to_string(coordinator_port), job);
  // It would not tell of a write that failed.
  const Descriptor out = output_.connect(0, STDOUT_FILENO);
  const Descriptor err = output_.connect(0, STDERR_FILENO);
  spec.output_fd = out.get();
  spec.error_fd = err.get();
  process_.emplace(with_secret(std::move(spec), secret), &reaper_);
  output_.start();
}

void Mpirun::update(Events& events, RunResult& run_result) {
  output_.update();
  reader_keeps_up_ = since_held_up_.has_run_out(!output_.is_held_up());
  if (const auto ending = process_->ending()) {
    run_result.note_fault(
        fmt::format("mpirun ended with status {} before the job did; see its message above. Each "
                    "machine needs ssh without a password, and this muster, its MPI and the "
                    "working folder at the same paths",
                    ending->status()));
  } else if (suspension_.has_run_out(process_->is_suspended())) {
    run_result.note_fault(kSuspendedMpirun);
    ::kill(process_->pid(), SIGCONT);  // For the output that it holds.
  }
  events.wake_at(from_now(StallTimer::kRound));
}

void Mpirun::hear(int rank, const Message& message, RunResult& run_result) const {
  if (!std::holds_alternative<HeldUp>(message) || !reader_keeps_up_) return;
  run_result.note_fault(
      fmt::format("mpirun is stuck: it has taken none of rank {}'s output within --timeout. {}",
                  rank, kWhyMpirunSticks));
}

std::string Mpirun::finish(Events& events, Seconds time_limit) {
  const std::string trouble = bring_to_an_end(events, time_limit);
  process_.reset();
  output_.finish();
  while (!output_.update()) wait(events);
  return output_.loss().empty() ? trouble : output_.loss();
}

std::string Mpirun::bring_to_an_end(Events& events, Seconds time_limit) {
  if (!ends_within(events, time_limit)) {
    const bool was_suspended = process_->is_suspended();
    ::kill(process_->pid(), SIGCONT);
    if (was_suspended && ends_within(events, kCleanUpTime)) return kSuspendedMpirun;
    ::kill(process_->pid(), SIGTERM);
    ends_within(events, kCleanUpTime);
    if (time_limit == Seconds(0) || output_.is_hurried()) {
      return "mpirun had to be stopped, so the ranks' last output may be lost";
    }
    return fmt::format(
        "mpirun was stuck for {} s after the ranks had ended, and had to be stopped, so their "
        "last output may be lost. {}",
        time_limit.count(), kWhyMpirunSticks);
  }
  const int status = process_->ending()->status();
  if (status == 0) return {};
  return fmt::format("mpirun ended with status {}, so the ranks' last output may be lost", status);
}

bool Mpirun::ends_within(Events& events, Seconds time_limit) {
  StallTimer idle(time_limit);
  StallTimer hurried(std::min(time_limit, kCleanUpTime));
  while (!process_->ending()) {
    // A slow reader is no fault of mpirun's.
    if (idle.has_run_out(!output_.is_busy()) || hurried.has_run_out(output_.is_hurried())) {
      return false;
    }
    output_.update();
    if (wait(events) == SIGKILL) return false;
  }
  return true;
}

int Mpirun::wait(Events& events) {
  output_.watch(events);
  events.wake_at(from_now(StallTimer::kRound));
  const int signal = events.wait();
  if (is_interrupt(signal)) hurry();
  if (signal == SIGSTOP) Events::suspend();
  return signal;
}

}  // namespace muster::launcher
