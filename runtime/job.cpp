#include "runtime/job.h"

#include <ATen/Context.h>

#include "core/comm/shm/shm_communicator.h"
#include "core/text.h"
#include "core/torch/cpu_allocator.h"

namespace muster::detail {
namespace {

Job join() {
  Job job{.settings = settings_from_environment(),
          .membership = core::Membership::from_environment()};
  check_consistent(job.settings);
  if (job.membership.rank == 0 && !job.settings.cpu && at::hasCUDA()) {
    core::notice(
        "this version trains on the CPU, not on the GPU that LibTorch sees; --cpu says so");
  }
  if (job.settings.cpu_allocator_cache) core::use_caching_cpu_allocator();
  job.communicator = job.membership.size == 1
                         ? core::make_lone_communicator()
                         : core::make_shm_communicator(job.membership,
                                                       core::Seconds(job.settings.timeout_seconds));
  return job;
}

}  // namespace

Job& Job::of_this_process() {
  // Never destroyed. A rank leaves its job by ending, so nothing waits for another rank on the way
  // out, and the others cannot notice that it has gone before its launcher does.
  static auto* const job = new Job(join());
  return *job;
}

}  // namespace muster::detail
