#include "launcher/rendezvous/secrets.h"

#include <fmt/format.h>

#include "base/network.h"
#include "base/secret_file.h"
#include "base/table.h"
#include "base/text.h"

namespace muster::launcher {

Secret secret_of(const Plan& plan) {
  const std::string& file = plan.settings.secret_file;
  if (!file.empty()) return load_secret(file, /*is_one_machine=*/false);
  if (plan.machines() == 1 && plan.hosts.empty() && !plan.settings.is_elastic()) {
    return Secret::random();
  }
  const std::string host =
      plan.uses_mpirun ? address_for_agents(plan) : plan.settings.main_process_ip;
  return load_secret("", /*is_one_machine=*/Address::for_serving(host, 0).is_loopback());
}

std::string secret_of_ranks(const Secret& of_launchers, const Start& start) {
  return of_launchers
      .derive(fmt::format("start {} {} of {}", start.restarts, start.generation, start.run_id))
      .text();
}

ProcessSpec with_secret(ProcessSpec mpirun, const Secret& secret) {
  const bool has_file = !secret.file().empty();
  // Even an empty one, which hides that of an enclosing job.
  mpirun.variables[kJobSecretVariable] = has_file ? "" : secret.text();
  if (has_file) {
    const std::string name = setting_named("secret_file").variable();
    // On another machine, the user or the home folder may be another.
    const std::string usual = "~/.config/muster/secret";
    mpirun.variables[name] = secret.file() == with_home(usual) ? usual : secret.file();
    mpirun.command.insert(mpirun.command.begin() + 1, {"-x", name});
  }
  return mpirun;
}

}  // namespace muster::launcher
