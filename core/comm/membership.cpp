#include "core/comm/membership.h"

#include <limits>

#include "settings/fail.h"
#include "settings/port.h"
#include "settings/settings.h"

namespace muster::core {
namespace {

constexpr int kMost = std::numeric_limits<int>::max();

int required(const std::string& name, int lowest, int highest) {
  const auto value = integer_variable(name, lowest, highest);
  if (!value) {
    fail(
        "WORLD_SIZE asks for several ranks, but {} is not set; start the program with muster "
        "launch",
        name);
  }
  return *value;
}

/// Under these launchers each process would otherwise train alone, and all would save to one place.
void refuse_other_launchers() {
  for (const char* name : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"}) {
    if (const int size = integer_variable(name, 0, kMost).value_or(1); size > 1) {
      fail(
          "{} is {}, but this version cannot join ranks that mpirun or srun started; use muster "
          "launch, or set WORLD_SIZE=1 to run each process alone",
          name, size);
    }
  }
}

}  // namespace

Membership Membership::from_environment() {
  const auto size = integer_variable("WORLD_SIZE", 1, kMost);
  if (!size) refuse_other_launchers();
  if (!size || *size == 1) return {};

  Membership membership{.rank = required("RANK", 0, *size - 1),
                        .size = *size,
                        .port = required("MASTER_PORT", 1, 65535)};
  membership.local_rank = integer_variable("LOCAL_RANK", 0, *size - 1).value_or(membership.rank);
  if (const int here = integer_variable("LOCAL_WORLD_SIZE", 1, kMost).value_or(*size);
      here != *size) {
    fail("only {} of the {} ranks are on this machine; this version runs a job on one machine",
         here, *size);
  }
  if (environment_variable("TORCHELASTIC_USE_AGENT_STORE") == "True") {
    membership.store_host = environment_variable("MASTER_ADDR").value_or(kLoopback);
  }
  membership.run_id = fmt::format("{}/{}", environment_variable("TORCHELASTIC_RUN_ID").value_or(""),
                                  environment_variable("TORCHELASTIC_RESTART_COUNT").value_or(""));
  return membership;
}

}  // namespace muster::core
