#pragma once

#include <filesystem>

#include "core/comm/process_group.h"
#include "core/trace.h"

namespace muster::detail {

/// Collective. Rank 0 writes the spans of all ranks, each as a process of the trace.
void write_chrome_trace(core::ProcessGroup& process_group, const std::vector<core::Span>& spans,
                        std::chrono::steady_clock::time_point zero,
                        const std::filesystem::path& file);

}  // namespace muster::detail
