#include "launcher/gpus.h"

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <filesystem>

#include "settings/fail.h"

namespace muster::launcher {

int gpu_count(const Settings& settings) {
  if (!settings.may_use_gpus()) return 0;
  const char* mask = std::getenv("CUDA_VISIBLE_DEVICES");
  for (const std::string& id : settings.gpu_ids) {
    if (mask != nullptr && fmt::format(",{},", mask).find("," + id + ",") == std::string::npos) {
      fail(
          "--gpu-ids names GPU {}, but CUDA_VISIBLE_DEVICES allows only '{}'; choose among those, "
          "or unset it",
          id, mask);
    }
  }
  if (!settings.gpu_ids.empty()) return static_cast<int>(settings.gpu_ids.size());
  int present = 0;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/dev", ignored)) {
    const std::string name = entry.path().filename();
    if (name.starts_with("nvidia") && name.size() > 6 && std::isdigit(name[6]) != 0) ++present;
  }
  if (mask == nullptr || present == 0) return present;
  const std::string_view list = mask;
  if (list.empty() || list.starts_with('-') || list == "NoDevFiles") return 0;
  return static_cast<int>(std::ranges::count(list, ',')) + 1;
}

bool runs_on_cpus(const Settings& settings) {
  if (!settings.may_use_gpus()) return true;
  // Those of AMD, and those that Windows lends to its Linux.
  return gpu_count(settings) == 0 && !std::filesystem::exists("/dev/kfd") &&
         !std::filesystem::exists("/dev/dxg");
}

}  // namespace muster::launcher
