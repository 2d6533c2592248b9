#pragma once

#include <cstdint>
#include <initializer_list>

namespace muster::core {

/// A seed in which each bit depends on all of the words. It uses SplitMix64's finaliser.
constexpr std::uint64_t mixed_seed(std::initializer_list<std::uint64_t> words) {
  std::uint64_t seed = 0;
  for (const std::uint64_t word : words) {
    seed = (seed ^ word) + 0x9e3779b97f4a7c15;
    seed = (seed ^ (seed >> 30)) * 0xbf58476d1ce4e5b9;
    seed = (seed ^ (seed >> 27)) * 0x94d049bb133111eb;
    seed ^= seed >> 31;
  }
  return seed;
}

}  // namespace muster::core
