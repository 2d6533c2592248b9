#include "launcher/environment.h"

#include <unistd.h>

#include <algorithm>

#include "settings/port.h"

namespace muster::launcher {

Variables rank_variables(const Settings& settings, int rank, int port, int cores) {
  Variables variables = {{"GROUP_RANK", "0"},
                         {"GROUP_WORLD_SIZE", "1"},
                         {"ROLE_NAME", "default"},
                         {"MASTER_ADDR", kLoopback},
                         {"MASTER_PORT", std::to_string(port)},
                         {"TORCHELASTIC_RESTART_COUNT", "0"},
                         {"TORCHELASTIC_MAX_RESTARTS", "0"},
                         {"TORCHELASTIC_RUN_ID", fmt::format("muster-{}", ::getpid())},
                         {"TORCHELASTIC_USE_AGENT_STORE", "False"}};
  for (const char* name : {"RANK", "LOCAL_RANK", "ROLE_RANK"}) {
    variables[name] = std::to_string(rank);
  }
  for (const char* name : {"WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"}) {
    variables[name] = std::to_string(settings.num_processes);
  }
  if (settings.num_cpu_threads_per_process > 0) {
    // LibTorch prefers MKL's variable to OpenMP's, so an inherited one would undo the flag.
    variables["OMP_NUM_THREADS"] = variables["MKL_NUM_THREADS"] =
        std::to_string(settings.num_cpu_threads_per_process);
  } else if (!environment_variable("OMP_NUM_THREADS")) {
    variables["OMP_NUM_THREADS"] = std::to_string(std::max(1, cores / settings.num_processes));
  }
  for (const Setting& setting : setting_table()) {
    variables[setting.variable()] = setting.print(settings);
  }
  return variables;
}

}  // namespace muster::launcher
