#pragma once

#include <memory>
namespace muster::state {

/// While the result lives, SIGTERM, SIGUSR1 and the first SIGINT are noted instead of ending the
/// process.
[[nodiscard]] std::shared_ptr<void> catch_preemption();
/// Whether one has come since the last call.
bool take_preemption();

}  // namespace muster::state
