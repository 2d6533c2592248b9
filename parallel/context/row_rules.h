#pragma once

#include <c10/core/Device.h>

#include <cstdint>

// The rules for operators that treat each position by itself: embeddings, norms, dropout and
// losses.
namespace muster::cp {

void install_row_rules();

/// A seed that is alike on ranks whose generators are, and new at each call. It waits for no
/// device.
std::uint64_t next_common_seed(c10::Device device);

}  // namespace muster::cp
