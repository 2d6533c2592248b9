#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/slurm.h"

namespace muster::launcher {

struct Gpu {
  std::string name;
  /// 0 if it is not known.
  std::uint64_t memory_bytes = 0;
};

/// What this process may use of this machine.
struct Hardware {
  std::string processor;
  int cores = 1;
  std::uint64_t memory_bytes = 0;
  std::uint64_t available_bytes = 0;
  std::vector<Gpu> gpus;
  /// Why nvidia-smi, though it is there, could not list them.
  std::string gpu_trouble;
  std::optional<std::string> mpirun;
  bool has_slurm = false;
  /// Empty outside one of Slurm's allocations.
  std::vector<slurm::Node> allocation;
};

/// It asks nvidia-smi, which can take seconds, so a launch does without.
Hardware detect_hardware();

}  // namespace muster::launcher
