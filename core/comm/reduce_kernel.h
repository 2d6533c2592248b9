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

/// The same in two halves: each machine combines its ranks' values to a partial result, and then
/// those are combined. They are kept in float32 too, unless they `may_round`.
class SplitReduction {
 public:
  SplitReduction(c10::ScalarType dtype, Reduction reduction, std::size_t ranks, bool may_round);

  // In each, `bytes` counts those of the values' own type.
  std::size_t partial_bytes(std::size_t bytes) const;
  void start(std::byte* partial, std::span<std::byte* const> sources, std::size_t bytes) const;
  void finish(std::byte* destination, std::span<std::byte* const> partials, std::size_t bytes,
              bool accumulate) const;

 private:
  c10::ScalarType dtype_;
  Reduction reduction_;
  std::size_t ranks_;
  bool may_round_;
  bool widens_;
};

}  // namespace muster::core
