#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

// `muster-inspect` stands beside `muster`, and does for it whatever needs LibTorch.
namespace muster::cli {

/// Throws if it is missing.
std::string program_beside(const char* name);
inline std::string inspector_path() { return program_beside("muster-inspect"); }
/// Runs it, and returns what it prints. Throws its error.
nlohmann::json ask_inspector(std::vector<std::string> arguments);
/// Replaces this process with that program.
[[noreturn]] void become(std::string path, std::vector<std::string> arguments);

}  // namespace muster::cli
