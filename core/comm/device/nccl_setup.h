#pragma once

#include <optional>
#include <string>
#include <vector>

// What is decided before NCCL starts. None of it needs CUDA.
namespace muster::core::device {

struct NcclVersion {
  int major = 0;
  int minor = 0;
  int patch = 0;
};

/// `ncclConfig_t` grows with each minor release, and LibTorch fills one that Muster has allocated.
void require_same_nccl(NcclVersion of_muster, NcclVersion of_libtorch);

/// What a rank tells the others of its GPU.
struct GpuCard {
  /// NCCL takes ranks with different `NCCL_HOSTID`s for different machines, so that is part of it.
  std::string machine;
  std::string uuid;
  /// The device files of all GPUs that the rank may open, whatever `CUDA_VISIBLE_DEVICES` says.
  std::vector<std::string> gpu_files;

  std::string text() const;
  static GpuCard from_text(const std::string& text);
};

/// This and the next take a card for each rank.
void require_a_gpu_each(const std::vector<GpuCard>& cards);

/// If ranks on one machine are kept from each other's GPUs, as by `srun --gpus-per-task`, returns
/// what to tell the user. NCCL does not notice, and fails when it maps the other GPU's memory.
std::optional<std::string> warning_of_isolation(const std::vector<GpuCard>& cards);

/// Sets the variables that NCCL and `ProcessGroupNCCL` read when they start.
void set_nccl_variables(bool are_gpus_isolated);

}  // namespace muster::core::device
