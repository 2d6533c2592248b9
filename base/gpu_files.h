#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace muster {

/// The names of the device files of NVIDIA's GPUs that this process may open, sorted. A scheduler
/// or a container withholds the others through a cgroup, which leaves them listed in the folder.
std::vector<std::string> permitted_gpu_files(const std::filesystem::path& folder = "/dev");

}  // namespace muster
