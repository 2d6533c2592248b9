#include "launcher/dry_run.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/text.h"
#include "launcher/agent/environment.h"
#include "launcher/coordinator/mpirun.h"
#include "launcher/platform/cores.h"
#include "launcher/rendezvous/messages.h"

namespace muster::launcher {
namespace {

/// Stands for the free port that only a real launch can choose.
constexpr int kPortToShow = 29501;

std::string command_line(const Variables& variables, const std::vector<std::string>& command) {
  std::vector<std::string> words;
  words.reserve(variables.size() + command.size());
  for (const auto& [name, value] : variables) words.push_back(name + "=" + shell_word(value));
  for (const std::string& word : command) {
    const bool looks_like_variable = &word == &command.front() && word.find('=') != word.npos;
    words.push_back(looks_like_variable ? shell_quoted(word) : shell_word(word));
  }
  return fmt::to_string(fmt::join(words, " "));
}

/// What each rank that this launcher is in charge of gets.
std::vector<Variables> variables_by_rank(const Plan& plan, int port) {
  const Settings settings = plan.settings_of_ranks(plan.machines());
  Start start{.machine = plan.machine(),
              .machines = plan.machines(),
              .store_host = plan.machines() > 1 ? settings.main_process_ip : kLoopback,
              .store_port = port,
              .run_id = "muster-dry-run"};
  std::vector<int> shares;
  shares.reserve(plan.hosts.size());
  for (const Host& host : plan.hosts) shares.push_back(host.slots.value());
  if (shares.empty()) {
    shares = {plan.ranks() / plan.machines()};
    start.first_rank = plan.machine() * shares.front();
  } else {
    start.store_host = plan.hosts.front().without_user();
  }
  const int cores = usable_cores();
  std::vector<Variables> ranks;
  for (const int share : shares) {
    start.ranks = start.local_size = share;
    for (int index = 0; index < share; ++index) {
      ranks.push_back(rank_variables(settings, start, index, cores));
    }
    start.first_rank += share;
    ++start.machine;
  }
  return ranks;
}

}  // namespace

std::string describe_launch(const Plan& plan) {
  const bool has_port =
      !plan.uses_mpirun && plan.machines() == 1 && plan.settings.main_process_port != 0;
  std::vector<Variables> ranks =
      variables_by_rank(plan, has_port ? plan.settings.main_process_port : kPortToShow);

  Variables common = ranks.front();
  std::erase_if(common, [&](const auto& variable) {
    return variable.first == "RANK" || variable.first == "LOCAL_RANK" ||
           std::ranges::any_of(ranks, [&](const Variables& rank) {
             const auto own = rank.find(variable.first);
             return own == rank.end() || own->second != variable.second;
           });
  });
  std::string script = fmt::format("# A dry run: {} of the job's {} ranks would start from here.\n",
                                   ranks.size(), plan.ranks());
  if (!has_port) script += "# A real launch takes a free port for MASTER_PORT.\n";
  for (const auto& [name, value] : common) {
    script += fmt::format("export {}={}\n", name, shell_word(value));
  }
  if (plan.uses_mpirun) {
    const ProcessSpec mpirun = mpirun_spec(plan, "HOSTFILE", "ADDRESS", "PORT", "JOB");
    for (const std::string& line : split(print_hostfile(plan.hosts), '\n')) {
      script += fmt::format("# In HOSTFILE: {}\n", line);
    }
    script += fmt::format(
        "# mpirun places agents, which report to the launcher's ADDRESS and PORT.\n{}\n"
        "# Each agent starts one of these.\n",
        command_line(mpirun.variables, mpirun.command));
  }
  for (Variables& rank : ranks) {
    std::erase_if(rank, [&](const auto& variable) { return common.contains(variable.first); });
    script += command_line(rank, plan.command) + " &\n";
  }
  return script + "wait\n";
}

}  // namespace muster::launcher
