#include "base/gpu_files.h"

#include <unistd.h>

#include <algorithm>
#include <string_view>

namespace muster {

std::vector<std::string> permitted_gpu_files(const std::filesystem::path& folder) {
  constexpr std::string_view kStem = "nvidia";
  std::vector<std::string> names;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(folder, ignored)) {
    const std::string name = entry.path().filename();
    const bool is_gpu = name.starts_with(kStem) && name != kStem &&
                        name.find_first_not_of("0123456789", kStem.size()) == std::string::npos;
    // `access` asks the cgroup too, and does not wake the GPU as opening it would.
    if (is_gpu && ::access(entry.path().c_str(), R_OK | W_OK) == 0) names.push_back(name);
  }
  std::ranges::sort(names);
  return names;
}

}  // namespace muster
