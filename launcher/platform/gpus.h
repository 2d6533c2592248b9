#pragma once

#include "base/settings.h"

// What can be known of this machine's GPUs without loading their driver.
namespace muster::launcher {

/// The indices or UUIDs that CUDA_VISIBLE_DEVICES allows. Unset if that is.
std::optional<std::vector<std::string>> allowed_gpus();

/// How many its ranks would use. Throws if `--gpu-ids` names one that this process may not use.
int gpu_count(const Settings& settings);

/// Whether the ranks are sure to find none, of any make.
bool runs_on_cpus(const Settings& settings);

}  // namespace muster::launcher
