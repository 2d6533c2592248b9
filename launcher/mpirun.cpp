#include "launcher/mpirun.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <iostream>

#include "launcher/secrets.h"
#include "settings/fail.h"
#include "settings/text.h"

namespace muster::launcher {
namespace {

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
  if (const auto folder = stand_in_for_dev_shm(plan)) {
    parameters[kBackingFolderIn4] = parameters[kBackingFolderIn5] = *folder;
  }
  std::erase_if(parameters,
                [](const auto& entry) { return environment_variable(entry.first).has_value(); });
  return parameters;
}

/// Before mpirun starts, because it may itself fill /dev/shm.
ProcessSpec announced(const Plan& plan, ProcessSpec spec) {
  if (const auto folder = stand_in_for_dev_shm(plan)) {
    std::cerr << fmt::format("muster: /dev/shm is too small for MPI, which uses {} instead\n",
                             printable(*folder));
  }
  return spec;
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

ProcessSpec mpirun_spec(const Plan& plan, const std::string& leader_host,
                        const std::string& leader_port, const std::string& job) {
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
    std::vector<std::string> places;
    places.reserve(plan.hosts.size());
    for (const Host& host : plan.hosts) {
      places.push_back(fmt::format("{}:{}", host.name, host.slots.value()));
    }
    command.insert(command.end(), {"--host", fmt::to_string(fmt::join(places, ","))});
    for (const std::string& name : variables_to_export()) {
      command.insert(command.end(), {"-x", name});
    }
  }
  command.insert(command.end(), {"-x", fmt::format("MUSTER_TIMEOUT={}", plan.timeout().count())});
  command.insert(command.end(), {std::filesystem::read_symlink("/proc/self/exe"), kAgentCommand,
                                 leader_host, leader_port, job});
  return {.command = command, .variables = mpi_parameters(plan), .keeps_input = true};
}

std::string address_for_agents(const Plan& plan) {
  if (plan.hosts.empty()) return kLoopback;
  if (!plan.settings.main_process_ip.empty()) return plan.settings.main_process_ip;
  for (const Host& host : plan.hosts) {
    try {
      const Address address = Address::resolve(host.without_user(), 0);
      if (!address.is_loopback()) return address.route_from_here().host();
    } catch (const Error& error) {
      fail("{}. If only ssh knows it, give this machine's address with --main-process-ip",
           error.what());
    }
  }
  return kLoopback;
}

Mpirun::Mpirun(const Plan& plan, const std::string& leader_host, int leader_port,
               const std::string& job, const Secret& secret)
    : process_(with_secret(announced(plan, mpirun_spec(plan, leader_host,
                                                       std::to_string(leader_port), job)),
                           secret),
               nullptr) {}

void Mpirun::finish(Events& events, Seconds patience) {
  const auto ends_within = [&](Seconds limit) {
    for (const auto deadline = from_now(limit); !ending();) {
      events.wake_at(deadline);
      const int signal = events.wait();
      if (Clock::now() >= deadline || is_interrupt(signal) || signal == SIGKILL) return false;
    }
    return true;
  };
  if (ends_within(patience)) return;
  ::kill(process_.pid(), SIGTERM);
  ends_within(Seconds(2));
}

}  // namespace muster::launcher
