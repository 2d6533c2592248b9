#include "launcher/agent/environment.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/elastic.h"
#include "base/secret_file.h"
#include "base/table.h"
#include "base/text.h"
#include "launcher/plan/python_ranks.h"
#include "launcher/rendezvous/messages.h"

namespace muster::launcher {

Variables rank_variables(const Settings& settings, const Start& start, int index, int cores) {
  using std::to_string;
  const std::string rank = to_string(start.first_rank + index);
  const std::string size = to_string(settings.num_processes.value());
  Variables variables = {{"RANK", rank},
                         {"ROLE_RANK", rank},
                         {"WORLD_SIZE", size},
                         {"ROLE_WORLD_SIZE", size},
                         {"LOCAL_RANK", to_string(start.first_local_rank + index)},
                         {"LOCAL_WORLD_SIZE", to_string(start.local_size)},
                         {"GROUP_RANK", to_string(start.machine)},
                         {"GROUP_WORLD_SIZE", to_string(start.machines)},
                         {"ROLE_NAME", "default"},
                         {"MASTER_ADDR", start.store_host},
                         {"MASTER_PORT", to_string(start.store_port)},
                         {"TORCHELASTIC_RESTART_COUNT", to_string(start.restarts)},
                         {"TORCHELASTIC_MAX_RESTARTS", to_string(settings.max_restarts)},
                         {"TORCHELASTIC_RUN_ID", start.run_id},
                         {"TORCHELASTIC_USE_AGENT_STORE", "False"}};
  if (!start.secret.empty()) variables[kJobSecretVariable] = start.secret;
  if (!start.generation.empty()) variables[elastic::kGenerationVariable] = start.generation;
  variables.merge(accelerate_variables(settings));
  // One place in an MPI job, given to this launcher, cannot serve several ranks, or starts.
  if ((start.ranks > 1 || settings.is_elastic()) && environment_variable("PMIX_RANK")) {
    variables["PMIX_RANK"] = "";
  }
  // Open MPI brings UCX, whose hooks on mmap take 0.4 s to set up, and serve only its networks.
  const bool may_use_mpi =
      settings.backend == Backend::kMpi || !settings.mpirun_hostfile.empty() ||
      (start.local_size != settings.num_processes && environment_variable("PMIX_RANK"));
  if (!may_use_mpi && !environment_variable("UCX_MEM_EVENTS")) {
    variables["UCX_MEM_EVENTS"] = "no";
  }
  if (!settings.gpu_ids.empty()) {
    variables["CUDA_VISIBLE_DEVICES"] = fmt::to_string(fmt::join(settings.gpu_ids, ","));
  }
  if (settings.num_cpu_threads_per_process > 0) {
    // LibTorch prefers MKL's variable to OpenMP's, so an inherited one would undo the flag.
    variables["OMP_NUM_THREADS"] = variables["MKL_NUM_THREADS"] =
        to_string(settings.num_cpu_threads_per_process);
  } else if (!environment_variable("OMP_NUM_THREADS")) {
    variables["OMP_NUM_THREADS"] = to_string(std::max(1, cores / start.local_size));
  }
  for (const Setting& setting : setting_table()) {
    variables[setting.variable()] = setting.print(settings);
  }
  return variables;
}

}  // namespace muster::launcher
