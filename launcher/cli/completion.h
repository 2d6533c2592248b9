#pragma once

#include <CLI/CLI.hpp>
#include <string>

namespace muster::cli {

/// Made from the parser's own commands and flags. `shell` is bash or zsh.
std::string completion_script(const CLI::App& app, const std::string& shell);

}  // namespace muster::cli
