#include "launcher/plan/plan.h"

#include <algorithm>
#include <iostream>

#include "base/fail.h"
#include "base/network.h"
#include "base/slurm.h"
#include "base/text.h"
#include "launcher/plan/python_ranks.h"
#include "launcher/platform/gpus.h"

namespace muster::launcher {
namespace {

int equal_share(int ranks, int machines) {
  if (ranks % machines != 0) {
    fail(
        "--num-processes is {}, which {} machines cannot share equally; it counts the ranks of all "
        "machines",
        ranks, machines);
  }
  return ranks / machines;
}

/// Gives each host its ranks: an equal share if the machines were counted, else up to its slots.
void place_on_hosts(Plan& plan) {
  Settings& settings = plan.settings;
  std::vector<Host>& hosts = plan.hosts;
  if (settings.num_machines > std::ssize(hosts)) {
    fail("--num-machines is {}, but the hostfile or the allocation has only {}", plan.machines(),
         hosts.size());
  }
  if (settings.num_machines) hosts.resize(static_cast<std::size_t>(plan.machines()));
  const int count = static_cast<int>(hosts.size());
  const int by_default = std::max(1, gpu_count(settings));
  std::int64_t slots = 0;
  for (const Host& host : hosts) slots += host.slots.value_or(by_default);

  const bool has_slots =
      std::ranges::any_of(hosts, [](const Host& host) { return host.slots.has_value(); });
  const bool shares_equally = settings.num_processes && (settings.num_machines || !has_slots);
  if (!settings.num_processes && slots > kMaxProcesses) {
    fail("the machines have {} slots, but a job has at most {} ranks; give --num-processes", slots,
         kMaxProcesses);
  }
  int left = settings.num_processes.value_or(static_cast<int>(slots));
  settings.num_processes = left;
  if (!shares_equally && left > slots) {
    fail(
        "--num-processes is {}, but the machines have only {} slots; give them more, or add "
        "--num-machines to share the ranks equally",
        left, slots);
  }
  for (Host& host : hosts) {
    host.slots = shares_equally ? equal_share(plan.ranks(), count)
                                : std::min(left, host.slots.value_or(by_default));
    left -= *host.slots;
    if (const auto most = std::exchange(host.max_slots, std::nullopt); most && host.slots > most) {
      fail("{} would get {} ranks, but its max_slots is {}; start fewer, or add machines",
           host.name, *host.slots, *most);
    }
  }
  std::erase_if(hosts, [](const Host& host) { return host.slots == 0; });
  settings.num_machines = static_cast<int>(hosts.size());
}

void plan_mpirun(Plan& plan) {
  const Settings& settings = plan.settings;
  if (!settings.mpirun_hostfile.empty()) {
    plan.hosts = read_hostfile(settings.mpirun_hostfile);
  } else if (const auto nodes = slurm::allocated_nodes();
             nodes.size() > 1 && !slurm::current_step()) {
    for (const slurm::Node& node : nodes) plan.hosts.push_back({node.name, node.tasks});
  }
  if (settings.machine_rank > 0 || (plan.hosts.empty() && settings.num_machines > 1)) {
    fail(
        "MPI starts the ranks of all machines from one. Run muster launch once, with "
        "--mpirun-hostfile FILE and no --machine-rank; under Slurm, run it without srun");
  }
  if (!plan.hosts.empty()) place_on_hosts(plan);
}

/// Under srun, each task is a launcher.
void follow_step(Settings& settings, const slurm::Step& step) {
  if (!settings.num_machines) settings.num_machines = step.tasks;
  if (settings.num_machines != step.tasks && !settings.is_elastic()) return;
  if (!settings.machine_rank) settings.machine_rank = step.task;
  if (settings.rdzv_id.empty()) settings.rdzv_id = step.id;
  if (settings.main_process_port == 0) settings.main_process_port = port_for_job(step.id);
  if (settings.main_process_ip.empty()) {
    settings.main_process_ip = step.local_tasks == step.tasks ? kLoopback : step.first_host;
  }
}

int default_ranks_per_machine(const Settings& settings) {
  if (const int gpus = gpu_count(settings); gpus > 0) return gpus;
  const std::vector<slurm::Node> nodes = slurm::allocated_nodes();
  // Without a task count, Slurm shows a task for each processor.
  const bool has_tasks =
      environment_variable("SLURM_NTASKS") || environment_variable("SLURM_NTASKS_PER_NODE");
  return has_tasks && !nodes.empty() && !slurm::current_step() ? nodes.front().tasks : 1;
}

void plan_launchers(Plan& plan) {
  Settings& settings = plan.settings;
  equal_share(plan.ranks(), plan.machines());
  if (!settings.machine_rank || settings.main_process_ip.empty()) {
    fail(
        "with --num-machines {}, each launcher needs its own --machine-rank, and the "
        "--main-process-ip of machine 0",
        plan.machines());
  }
  if (settings.main_process_port == 0) settings.main_process_port = kCustomaryPort;
}

void plan_elastic(Plan& plan) {
  Settings& settings = plan.settings;
  if (!settings.num_processes) settings.num_processes = default_ranks_per_machine(settings);
  if (!settings.machine_rank) settings.machine_rank = std::min(1, plan.machines() - 1);
  if (settings.main_process_port == 0) settings.main_process_port = kCustomaryPort;
  if (settings.main_process_ip.empty()) {
    fail("in an elastic job, each launcher needs the --main-process-ip of machine 0");
  }
  if (std::int64_t{*settings.num_processes} * plan.machines() > kMaxProcesses) {
    fail("{} machines with {} ranks each are more than the {} ranks that a job can have",
         plan.machines(), *settings.num_processes, kMaxProcesses);
  }
  if (plan.machines_to_use(plan.machines()) > 0) return;
  fail(
      "the mesh takes ranks in groups of {}, which no {} to {} machines have with --num-processes "
      "{} "
      "each; change one of them",
      settings.model_parallel_size() * settings.fsdp_shard_size.value_or(1),
      settings.min_machines.value(), plan.machines(), *settings.num_processes);
}

}  // namespace

Settings Plan::settings_of_ranks(int machine_count) const {
  Settings told = settings;
  told.num_processes =
      settings.is_elastic() ? settings.num_processes.value() * machine_count : ranks();
  return told;
}

int Plan::machines_to_use(int present) const {
  const std::int64_t group = settings.model_parallel_size() * settings.fsdp_shard_size.value_or(1);
  for (int count = std::min(present, machines()); count >= settings.min_machines.value(); --count) {
    if (std::int64_t{count} * settings.num_processes.value() % group == 0) return count;
  }
  return 0;
}

Plan make_plan(Settings given, std::vector<std::string> command) {
  Plan plan{.settings = std::move(given), .command = std::move(command)};
  Settings& settings = plan.settings;
  const auto step = slurm::current_step();
  if (step && step->tasks > 1) follow_step(settings, *step);
  if (settings.is_elastic()) {
    plan_elastic(plan);
    check_python_settings(plan);
    return plan;
  }

  plan.uses_mpirun = settings.backend == Backend::kMpi || !settings.mpirun_hostfile.empty();
  if (plan.uses_mpirun) {
    plan_mpirun(plan);
  } else if (const auto nodes = slurm::allocated_nodes();
             nodes.size() > 1 && !step && !settings.num_machines) {
    std::cerr << fmt::format(
        "muster: the allocation has {} nodes, but the ranks start on this one alone; for all of "
        "them, use srun --ntasks-per-node=1 muster launch, or --backend mpi\n",
        nodes.size());
  }
  if (!settings.num_machines) settings.num_machines = 1;
  if (!settings.num_processes) {
    settings.num_processes = plan.machines() * default_ranks_per_machine(settings);
  }
  if (!plan.uses_mpirun && plan.machines() > 1) plan_launchers(plan);
  if (!settings.machine_rank) settings.machine_rank = 0;
  if (plan.machine() >= plan.machines()) {
    fail("--machine-rank is {}, but with --num-machines {} it must be from 0 to {}", plan.machine(),
         plan.machines(), plan.machines() - 1);
  }
  check_python_settings(plan);
  return plan;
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

}  // namespace muster::launcher
