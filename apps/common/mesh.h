#pragma once

#include <muster/accelerator.h>

namespace muster::apps {

/// The ranks along an axis of the launcher's mesh.
inline int ranks_along(const Accelerator& accelerator, const std::string& axis) {
  return accelerator.device_mesh().group(axis).size();
}

/// One process runs a model in micro-batches too, if it is given their number.
inline bool has_pipeline(const Accelerator& accelerator) {
  return ranks_along(accelerator, "pp") > 1 ||
         !accelerator.launch_settings()["pp_microbatches"].empty();
}

/// Those that have the same rows, and the same results.
inline ProcessGroup model_parallel_group(const Accelerator& accelerator) {
  return accelerator.device_mesh().group_along({"pp", "cp", "tp"});
}

}  // namespace muster::apps
