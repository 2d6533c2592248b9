#pragma once

#include <c10/core/ScalarType.h>
#include <muster/options.h>

#include <cstddef>
#include <span>

namespace muster::core {

/// Combines `bytes` of each source, in order, and stores or adds the result in each destination.
/// A destination may be one of the sources. Types narrower than float32 are combined in float32.
void reduce_buffers(std::span<std::byte* const> destinations, std::span<std::byte* const> sources,
                    std::size_t bytes, c10::ScalarType dtype, Reduction reduction, bool accumulate);

}  // namespace muster::core
