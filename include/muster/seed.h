#pragma once

#include <cstdint>

namespace muster {

/// Fill it by field name.
struct SeedOptions {
  /// Whether to add the rank to the seed, so that ranks draw different numbers before training too.
  bool device_specific = false;
  /// Whether to switch on LibTorch's deterministic algorithms.
  bool deterministic = false;
};

/// Seeds LibTorch's generators, on the CPU and on all devices. Not collective. Ranks with one
/// seed draw the same numbers until they next train, and from then on each draws its own.
void set_seed(std::uint64_t seed, const SeedOptions& options = {});

}  // namespace muster
