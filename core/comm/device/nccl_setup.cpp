#include "core/comm/device/nccl_setup.h"

#include <fmt/ranges.h>

#include <cstdlib>
#include <map>
#include <sstream>
#include <utility>

#include "base/fail.h"

namespace muster::core::device {

void require_same_nccl(NcclVersion of_muster, NcclVersion of_libtorch) {
  if (of_muster.major == of_libtorch.major && of_muster.minor == of_libtorch.minor) return;
  fail(
      "Muster was compiled with the nccl.h of NCCL {}.{}.{}, but this LibTorch with that of "
      "{}.{}.{}, and their structures differ; run it with the LibTorch that it was built for, or "
      "build it again with -DLibTorchCuda_NCCL_DIR=FOLDER, where FOLDER has the latter",
      of_muster.major, of_muster.minor, of_muster.patch, of_libtorch.major, of_libtorch.minor,
      of_libtorch.patch);
}

std::string GpuCard::text() const {
  return fmt::format("{}\n{}\n{}", uuid, fmt::join(gpu_files, " "), machine);
}

GpuCard GpuCard::from_text(const std::string& text) {
  GpuCard card;
  std::istringstream lines(text);
  std::string files;
  std::getline(lines, card.uuid);
  std::getline(lines, files);
  std::getline(lines, card.machine, '\0');
  std::istringstream names(files);
  for (std::string name; names >> name;) card.gpu_files.push_back(name);
  return card;
}

void require_a_gpu_each(const std::vector<GpuCard>& cards) {
  std::map<std::pair<std::string, std::string>, std::size_t> owners;
  for (std::size_t rank = 0; rank < cards.size(); ++rank) {
    const auto [owner, is_free] = owners.try_emplace({cards[rank].machine, cards[rank].uuid}, rank);
    if (is_free) continue;
    fail(
        "ranks {} and {} would share a GPU, which NCCL does not allow; start no more ranks on a "
        "machine than it has GPUs, or give --cpu",
        owner->second, rank);
  }
}

std::optional<std::string> warning_of_isolation(const std::vector<GpuCard>& cards) {
  std::map<std::string, std::size_t> first_on;
  for (std::size_t rank = 0; rank < cards.size(); ++rank) {
    const std::size_t first = first_on.try_emplace(cards[rank].machine, rank).first->second;
    if (cards[first].gpu_files == cards[rank].gpu_files) continue;
    return fmt::format(
        "ranks {} and {} are on one machine, but may not open each other's GPUs (one has {}, the "
        "other {}), so NCCL goes through the host's memory, which is slower. For NVLink and "
        "peer-to-peer copies, give srun --gres-flags=allow-task-sharing, or --gpus-per-node in "
        "place of --gpus-per-task",
        first, rank, fmt::join(cards[first].gpu_files, ","), fmt::join(cards[rank].gpu_files, ","));
  }
  return std::nullopt;
}

void set_nccl_variables(bool are_gpus_isolated) {
  const auto unless_given = [](const char* name, const char* value) {
    ::setenv(name, value, /*overwrite=*/0);
  };
  // Under torchrun's value, LibTorch's watchdog would abort NCCL behind our back, and an aborted
  // collective looks finished. Under this one it only ends the process, a minute after an error.
  ::setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "3", /*overwrite=*/1);
  // These would turn that watchdog off, and block the thread that starts collectives.
  ::unsetenv("TORCH_NCCL_BLOCKING_WAIT");
  ::unsetenv("NCCL_BLOCKING_WAIT");
  // Waiting for a dump that nobody has asked for would delay the end by minutes.
  unless_given("TORCH_NCCL_DUMP_ON_TIMEOUT", "0");
  // The monitor of that watchdog ends the process by a clock of its own, whatever --timeout is.
  unless_given("TORCH_NCCL_ENABLE_MONITORING", "0");
  if (!are_gpus_isolated) return;
  // Each of these imports memory that was allocated through another rank's GPU. What is left is
  // plain files in /dev/shm.
  unless_given("NCCL_P2P_DISABLE", "1");
  unless_given("NCCL_NVLS_ENABLE", "0");
  unless_given("NCCL_PXN_DISABLE", "1");
  unless_given("NCCL_CUMEM_HOST_ENABLE", "0");
}

}  // namespace muster::core::device
