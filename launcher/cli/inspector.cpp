#include "launcher/cli/inspector.h"

#include <unistd.h>

#include <filesystem>

#include "base/fail.h"
#include "base/text.h"
#include "launcher/platform/capture.h"

namespace muster::cli {

std::string program_beside(const char* name) {
  const std::filesystem::path path =
      std::filesystem::read_symlink("/proc/self/exe").replace_filename(name);
  if (!std::filesystem::exists(path)) {
    fail("{} is missing; it comes with muster, and must stay in the same folder", path.string());
  }
  return path;
}

nlohmann::json ask_program(const char* name, std::vector<std::string> arguments) {
  // Loading LibTorch from a cluster's file system can take minutes.
  constexpr Seconds kTimeout{600};
  arguments.insert(arguments.begin(), program_beside(name));
  return nlohmann::json::parse(split(launcher::capture(arguments, kTimeout), '\n').back());
}

void become(std::string path, std::vector<std::string> arguments) {
  std::vector<char*> words = {path.data()};
  for (std::string& argument : arguments) words.push_back(argument.data());
  words.push_back(nullptr);
  ::execv(path.c_str(), words.data());
  fail("cannot start {}: {}", path, errno_text());
}

}  // namespace muster::cli
