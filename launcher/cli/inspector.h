#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

// `muster-inspect` stands beside `muster`, and does for it whatever needs LibTorch.
namespace muster::cli {

/// Throws if it is missing.
std::string program_beside(const char* name);
inline std::string inspector_path() { return program_beside("muster-inspect"); }
/// Runs that program, and returns the last line that it prints. Throws its error.
nlohmann::json ask_program(const char* name, std::vector<std::string> arguments);
inline nlohmann::json ask_inspector(std::vector<std::string> arguments) {
  return ask_program("muster-inspect", std::move(arguments));
}
/// Replaces this process with that program.
[[noreturn]] void become(std::string path, std::vector<std::string> arguments);

}  // namespace muster::cli
