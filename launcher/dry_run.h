#pragma once

#include "launcher/plan.h"

namespace muster::launcher {

/// The commands and variables with which this launcher would start its ranks, as a shell script.
/// Nothing is started, and no socket is opened.
std::string describe_launch(const Plan& plan);

/// As one word of a POSIX shell.
std::string shell_word(std::string_view text);

}  // namespace muster::launcher
