#include "launcher/cli/surroundings.h"

#include "base/fail.h"
#include "base/slurm.h"
#include "launcher/cli/display.h"
#include "launcher/platform/gpus.h"

namespace muster::cli {
namespace {

/// Where the config file gives that setting, if its value counts.
std::optional<std::string> place_in_file(const configuration::Resolution& resolution,
                                         const std::string& name) {
  const auto given = resolution.given.find(name);
  if (given == resolution.given.end() || given->second.origin.file.empty()) return std::nullopt;
  return given->second.origin.describe();
}

void check_tasks(const configuration::Resolution& resolution) {
  const auto key = place_in_file(resolution, "num_machines");
  const auto step = key ? slurm::current_step() : std::nullopt;
  const int machines = resolution.settings.num_machines.value_or(1);
  if (!key || !step || step->tasks == 1 || step->tasks == machines ||
      resolution.settings.is_elastic()) {
    return;
  }
  fail(
      "srun started {0} tasks, but {1} is {2}, so they would not be one job. Add --num-machines "
      "{0} "
      "to join them, or --num-machines {2} if separate jobs are meant",
      step->tasks, *key, machines);
}

void note_missing_gpus(const configuration::Resolution& resolution) {
  const Settings& settings = resolution.settings;
  const auto key = place_in_file(resolution, "cpu");
  // Under nccl the ranks refuse to start, and a hostfile's machines may have what this one lacks.
  if (!key || settings.cpu || settings.backend != Backend::kAuto ||
      !settings.mpirun_hostfile.empty() || !launcher::runs_on_cpus({})) {
    return;
  }
  tell(
      fmt::format("{} expects GPUs, but there is none here, so the ranks run on CPUs; add --cpu if "
                  "that is meant",
                  *key));
}

}  // namespace

void check_surroundings(const configuration::Resolution& resolution) {
  check_tasks(resolution);
  note_missing_gpus(resolution);
}

}  // namespace muster::cli
