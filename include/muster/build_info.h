#pragma once

#include <string>
#include <vector>

namespace muster {

/// The back ends that this build has, of `shm`, `tcp`, `mpi` and `nccl`.
std::vector<std::string> available_backends();

/// The GPUs that ranks could train on here. 0 in a build without NCCL.
int available_gpus();

}  // namespace muster
