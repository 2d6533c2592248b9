#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

// `muster-inspect` stands beside `muster`, and does for it whatever needs LibTorch.
namespace muster::cli {

/// Throws if it has not been built.
std::string inspector_path();
/// Runs it, and returns what it prints. Throws its error.
nlohmann::json ask_inspector(std::vector<std::string> arguments);
/// Replaces this process with it.
[[noreturn]] void become_inspector(std::vector<std::string> arguments);

}  // namespace muster::cli
