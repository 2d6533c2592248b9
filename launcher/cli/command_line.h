#pragma once

#include "launcher/cli/request.h"

namespace muster::cli {

/// Empty if it asked for help, the version or a completion script, and has been given that. Throws
/// if it is not valid.
std::optional<Request> parse_command_line(std::vector<std::string> arguments);

}  // namespace muster::cli
