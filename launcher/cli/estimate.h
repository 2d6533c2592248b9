#pragma once

#include "launcher/cli/request.h"

namespace muster::cli {

/// `muster estimate-memory`.
void estimate_memory(const Request& request);

}  // namespace muster::cli
