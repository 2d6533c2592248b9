#include "apps/hub/outputs.h"

#include <fmt/format.h>
#include <muster/error.h>
#include <unistd.h>

namespace muster::hub {

namespace fs = std::filesystem;

namespace {

/// The file itself, or those of a model's folder that the model is made of.
std::vector<fs::path> files_of(const fs::path& input) {
  if (std::error_code absent; !fs::is_directory(input, absent)) return {input};
  std::vector<fs::path> files;
  for (const auto& entry : fs::directory_iterator(input)) {
    const std::string name = entry.path().filename().string();
    if (name.ends_with("config.json") || name.find(".safetensors") != std::string::npos ||
        name.find(".bin") != std::string::npos) {
      files.push_back(entry);
    }
  }
  return files;
}

}  // namespace

void require_writable(const char* flag, const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (!error && ::access(folder.c_str(), W_OK) != 0) error.assign(errno, std::generic_category());
  if (error) {
    throw Error(fmt::format("cannot write to {} {}: {}", flag, folder.string(), error.message()));
  }
}

void require_not_an_input(const char* flag, const fs::path& output,
                          const std::vector<fs::path>& inputs) {
  for (const fs::path& input : inputs) {
    for (const fs::path& file : files_of(input)) {
      if (std::error_code absent; fs::equivalent(output, file, absent)) {
        throw Error(fmt::format("{} would overwrite {}; name another file", flag, file.string()));
      }
    }
  }
}

}  // namespace muster::hub
