#include <muster/build_info.h>

#include "core/comm/device/gpus.h"

namespace muster {

std::vector<std::string> available_backends() {
  std::vector<std::string> backends = {"shm"};
  if (MUSTER_HAS_TCP) backends.emplace_back("tcp");
  if (MUSTER_HAS_MPI) backends.emplace_back("mpi");
  if (MUSTER_HAS_NCCL) backends.emplace_back("nccl");
  return backends;
}

int available_gpus() { return core::usable_gpus(); }

}  // namespace muster
