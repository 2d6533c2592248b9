#pragma once

#include <cstddef>

// The system takes large blocks back as soon as they are freed, and filling fresh pages is about
// ten times slower than filling used ones. A training step asks for the same sizes again and again,
// so this allocator keeps them. Blocks in use and blocks kept together stay within 1.25 times the
// most that was ever in use.
namespace muster::core {

/// Makes LibTorch allocate its CPU tensors here from now on.
void use_caching_cpu_allocator();
/// From now on, the allocator that was there before serves again.
void give_back_cpu_allocator();

/// Returns the kept blocks to the system, and forgets the peak.
void trim_cpu_allocator();

std::size_t cached_cpu_bytes();

}  // namespace muster::core
