#pragma once

#include <ATen/core/Tensor.h>
#include <muster/options.h>

#include <cstdint>
#include <optional>
#include <string>

namespace muster::core {

/// A division of all ranks into groups of `size`, whose members lie `stride` apart.
struct Groups {
  int size = 1;
  int stride = 1;

  /// Where a rank stands in its group.
  int position_of(int rank) const { return rank / stride % size; }
  /// The rank that stands at `position` in the group of `rank`.
  int member(int rank, int position) const {
    return rank + ((position - position_of(rank)) * stride);
  }
  /// For groups of neighbours: the division that joins those who stand at the same position.
  Groups across(int ranks) const { return {.size = ranks / size, .stride = size}; }
  auto operator<=>(const Groups&) const = default;
};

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
  /// Empty: all ranks are one group.
  std::optional<Groups> groups;
  bool is_between_hosts = false;
  bool may_round = false;

  /// For a gather or a reduction that each group does by itself. All ranks still make the call, so
  /// that there is one order of calls to compare.
  Collective within(Groups division) &&;
  /// For an all-reduce of a few values on the CPU. It waits for the other ranks' hosts, and not for
  /// what their devices or its own have yet to do.
  Collective between_hosts() &&;
  /// If `allowed`, a reduction of halves may round its partial sums to their type, where it would
  /// otherwise send float32. A reduce-scatter may then change `data`.
  Collective rounding(bool allowed) &&;
  Groups groups_of(int ranks) const { return groups.value_or(Groups{.size = ranks}); }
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
