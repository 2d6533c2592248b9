#pragma once

#include "launcher/cli/request.h"

namespace muster::cli {

/// `muster env`. What cannot be found out is reported in its place, and stops nothing.
void report_environment(const Request& request);

}  // namespace muster::cli
