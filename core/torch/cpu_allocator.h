#pragma once

#include <cstddef>
#include <memory>

// The system takes large blocks back as soon as they are freed, and filling fresh pages is about
// ten times slower than filling used ones. So this allocator keeps their pages for the next.
namespace muster::core {

/// Pages in use and pages kept together exceed the most that was ever in use by one part in this.
inline constexpr std::size_t kPeakPerSlack = 32;

/// Makes LibTorch allocate its CPU tensors here from now on.
void use_caching_cpu_allocator();
/// From now on, the allocator that was there before serves again.
void give_back_cpu_allocator();

/// Returns the kept blocks to the system, and forgets the peak.
void trim_cpu_allocator();

/// For memory that comes from elsewhere for a while. Kept pages make way for it.
std::shared_ptr<void> count_as_allocated(std::size_t bytes);

std::size_t cached_cpu_bytes();

}  // namespace muster::core
