#pragma once

#include <cstdint>
#include <memory>
namespace muster::state {

/// While the result lives, SIGTERM, SIGUSR1 and the first SIGINT are noted instead of ending the
/// process.
[[nodiscard]] std::shared_ptr<void> catch_preemption();
/// How many have been noted in this process.
std::uint64_t preemptions();

}  // namespace muster::state
