#include "base/fail.h"
#include "core/comm/device/gpus.h"

namespace muster::core {

int usable_gpus() { return 0; }

std::shared_ptr<void> allocate_pinned(c10::Device /*gpu*/, std::size_t /*bytes*/) { return {}; }

std::unique_ptr<Transport> make_nccl_transport(const Membership& /*membership*/,
                                               Seconds /*timeout*/) {
  fail(
      "this job asks for GPUs, but the program was built for CPUs alone; build it with a CUDA "
      "build of LibTorch and -DMUSTER_NCCL=ON, or give --cpu");
}

}  // namespace muster::core
