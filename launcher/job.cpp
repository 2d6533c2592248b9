#include "launcher/job.h"

#include <climits>
#include <iostream>

#include "base/fail.h"
#include "base/secret_file.h"
#include "base/text.h"
#include "launcher/agent/node_agent.h"
#include "launcher/coordinator/coordinator.h"
#include "launcher/coordinator/mpirun.h"
#include "launcher/coordinator/participants.h"
#include "launcher/elastic/member.h"
#include "launcher/rendezvous/secrets.h"

namespace muster::launcher {

int run_job(const Settings& settings, const std::vector<std::string>& command) {
  const Plan plan = make_plan(settings, command);
  // An agent would find out only when the others have started their ranks.
  if (plan.uses_mpirun && plan.hosts.empty() && !settings.log_dir.empty()) {
    for (int rank = 0; rank < plan.ranks(); ++rank) open_log(settings.log_dir, rank);
  }
  Events events;
  if (plan.settings.is_elastic()) return take_part(events, plan);
  if (!plan.uses_mpirun && plan.machines() == 1) return lead(events, plan, {}, kLoopback);

  const std::string host =
      plan.uses_mpirun ? address_for_agents(plan) : plan.settings.main_process_ip;
  const int port = plan.settings.main_process_port;
  if (plan.machine() > 0) {
    return follow(events, Address::resolve(host, port), introduce(plan), secret_of(plan),
                  plan.timeout());
  }
  if (Descriptor listener = Address::for_serving(host, port).try_listen()) {
    return lead(events, plan, std::move(listener), host);
  }

  std::cerr << fmt::format(
      "muster: cannot listen on {} port {}: {}. Machine 0 must be the one at --main-process-ip, "
      "and have --main-process-port free\n",
      host, port, errno_text());
  // If another launcher is there and takes itself for machine 0 too, both should learn of it.
  const Address address = Address::resolve(host, port);
  if (plan.uses_mpirun || !address.try_connect(Seconds(1))) return 1;
  return follow(events, address, introduce(plan), secret_of(plan), Seconds(1));
}

int run_agent(const std::string& host, int port, const std::string& job) {
  const auto from_mpirun = [](const std::string& name) {
    const auto value = integer_variable("OMPI_COMM_WORLD_" + name, 0, INT_MAX);
    if (!value) {
      fail("{} must be started by Open MPI's mpirun; other MPIs are not supported", kAgentCommand);
    }
    return *value;
  };
  // The coordinator sends the settings. Other variables may be ones that its flags have overridden.
  Settings settings;
  setting_named("timeout").assign_from_environment(settings);
  Events events;
  return follow(events, Address::resolve(host, port),
                {.version = MUSTER_VERSION,
                 .job = job,
                 .participant = from_mpirun("RANK"),
                 .host = host_name(),
                 .local_rank = from_mpirun("LOCAL_RANK"),
                 .local_size = from_mpirun("LOCAL_SIZE")},
                secret_from_environment(/*is_one_machine=*/false),
                Seconds(settings.timeout_seconds));
}

}  // namespace muster::launcher
