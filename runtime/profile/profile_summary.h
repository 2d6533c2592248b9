#pragma once

#include "base/seconds.h"
#include "core/trace.h"
#include "runtime/step/training.h"

// The two halves of a profile's line.
namespace muster::detail {

/// The parts add up to `length`. Waiting counts once, and not in the phase that it interrupts.
std::string summarise_time(const std::vector<core::Span>& spans, Seconds length,
                           std::uint64_t steps);
std::string summarise_memory(Training& training);

}  // namespace muster::detail
