#include <ATen/Version.h>
#include <muster/run.h>
#include <torch/version.h>

#include <iostream>

#include "apps/inspect/self_test.h"
#include "apps/inspect/units.h"
#include "core/comm/device/gpus.h"
#include "settings/fail.h"

namespace {

nlohmann::json describe_build() {
  std::vector<std::string> backends = {"shm"};
  if (MUSTER_HAS_MPI) backends.emplace_back("mpi");
  if (MUSTER_HAS_NCCL) backends.emplace_back("nccl");
  return {{"libtorch", TORCH_VERSION},
          {"cpu_kernels", at::get_cpu_capability()},
          {"gpus", muster::core::usable_gpus()},
          {"backends", backends}};
}

}  // namespace

int main(int argc, char** argv) {
  return muster::run([&] {
    const std::string job = argc > 1 ? argv[1] : "";
    if (job == "test" && argc == 2) {
      muster::inspect::run_self_test();
    } else if (job == "build" && argc == 2) {
      std::cout << describe_build() << '\n';
    } else if (job == "units" && argc == 3) {
      std::cout << muster::inspect::measure_units(argv[2]) << '\n';
    } else {
      muster::fail("this program serves muster test, muster env and muster estimate-memory");
    }
  });
}
