#include "launcher/platform/gpus.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>

#include "base/fail.h"
#include "base/gpu_files.h"
#include "base/text.h"

namespace muster::launcher {

std::optional<std::vector<std::string>> allowed_gpus() {
  const char* mask = std::getenv("CUDA_VISIBLE_DEVICES");
  if (mask == nullptr) return std::nullopt;
  std::vector<std::string> ids = split(mask, ',');
  // CUDA stops at the first that names no device, such as `-1` or Slurm's `NoDevFiles`.
  const auto names_one = [](const std::string& id) {
    return id.starts_with("GPU-") || id.starts_with("MIG-") || (id[0] >= '0' && id[0] <= '9');
  };
  ids.erase(std::ranges::find_if_not(ids, names_one), ids.end());
  return ids;
}

int gpu_count(const Settings& settings) {
  if (!settings.may_use_gpus()) return 0;
  const auto allowed = allowed_gpus();
  for (const std::string& id : settings.gpu_ids) {
    if (allowed && std::ranges::find(*allowed, id) == allowed->end()) {
      fail(
          "--gpu-ids names GPU {}, but CUDA_VISIBLE_DEVICES allows only '{}'; choose among those, "
          "or unset it",
          id, fmt::join(*allowed, ","));
    }
  }
  if (!settings.gpu_ids.empty()) return static_cast<int>(settings.gpu_ids.size());
  const auto present = static_cast<int>(permitted_gpu_files().size());
  return allowed && present > 0 ? static_cast<int>(allowed->size()) : present;
}

bool runs_on_cpus(const Settings& settings) {
  if (!settings.may_use_gpus()) return true;
  // Those of AMD, and those that Windows lends to its Linux.
  return gpu_count(settings) == 0 && !std::filesystem::exists("/dev/kfd") &&
         !std::filesystem::exists("/dev/dxg");
}

}  // namespace muster::launcher
