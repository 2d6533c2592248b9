#pragma once

#include <ATen/core/Tensor.h>
#include <muster/options.h>

#include <cstdint>
#include <string>

namespace muster::core {

/// One operation that all ranks take part in. Make it with the functions below.
struct Collective {
  enum class Kind : std::uint8_t {
    kBarrier,
    kBroadcast,
    kTransfer,
    kAllGather,
    kAllReduce,
    kReduceScatter
  };

  Kind kind = Kind::kBarrier;
  /// What the caller is doing, as in "saving 'h.0.weight'". Ranks must agree on this too, so that
  /// two operations of the same size cannot be mistaken for each other.
  std::string purpose;
  at::Tensor data;
  at::Tensor result;
  Reduction reduction = Reduction::kSum;
  int source = 0;
  int destination = 0;
  bool accumulate = false;

  /// Everything that must be equal on all ranks, in words.
  std::string describe() const;
  /// Throws unless a back end can run it on that many ranks, which compute on that device.
  void check(int ranks, c10::Device device) const;
};

// Tensors must be contiguous, and have the same shape and type on all ranks.

Collective barrier(std::string purpose);
Collective broadcast(std::string purpose, at::Tensor data, int source);
/// Copies one rank's `data` to one other's. The rest leave theirs untouched.
Collective transfer(std::string purpose, at::Tensor data, int source, int destination);
/// `data` is one equal part per rank. Each fills its own beforehand, and gets the others.
Collective all_gather(std::string purpose, at::Tensor data);
/// In place. All ranks get the same bits.
Collective all_reduce(std::string purpose, at::Tensor data, Reduction reduction);
/// `data` is one equal part per rank. Each gets the reduction of its part in, or added to,
/// `result`.
Collective reduce_scatter(std::string purpose, at::Tensor data, at::Tensor result,
                          Reduction reduction, bool accumulate = false);

}  // namespace muster::core
